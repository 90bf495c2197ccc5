// Tells the second half of a double click from a click that is meant.

const SECOND_CLICK_MS = 1_500;
const SAME_SPOT_PIXELS = 4;

/** A key's press has no `detail`, and is always meant. */
export const isSecondClick = (click, first) =>
  click.detail > 0 && first?.detail > 0 &&
  click.timeStamp - first.timeStamp < SECOND_CLICK_MS &&
  Math.hypot(click.x - first.x, click.y - first.y) <= SAME_SPOT_PIXELS;
