// Something that is read again and again while the tab is visible.

const PAUSE_MS = 2_000;
// A slow reading earns a longer pause, so that an open tab is never much of a service's load.
const PAUSE_PER_MS_SPENT = 4;
const LONGEST_PAUSE_MS = 20_000;
// A frozen service refuses no connection, so the call itself would fail only much later.
const LATE_MS = 5_000;
const LATE = { late: true, message: `The service has not answered for ${LATE_MS / 1000} s.` };

export class Feed {
  data = null;
  error = null;
  #turn = 0;
  #timer;
  #read;
  #changed;
  #longestPauseMs;

  constructor(read, changed, longestPauseMs = LONGEST_PAUSE_MS) {
    this.#longestPauseMs = longestPauseMs;
    this.#read = read;
    this.#changed = changed;
  }

  /** Read now. The answer to any earlier reading is dropped. */
  async refresh() {
    this.stop();
    if (document.hidden) return;
    const turn = this.#turn;
    const began = performance.now();
    if (this.data) this.#timer = setTimeout(() => this.#late(), LATE_MS);
    const outcome = await this.#read().then(
      (data) => ({ data, error: null }),
      // Old figures help through an outage, but not once the thing itself is gone or refused.
      (error) => ({ data: error.status >= 400 && error.status < 500 ? null : this.data, error }),
    );
    if (turn !== this.#turn) return;
    clearTimeout(this.#timer);
    Object.assign(this, outcome);
    if (!this.error?.denied) {
      const earned = (performance.now() - began) * PAUSE_PER_MS_SPENT;
      const pause = Math.min(this.#longestPauseMs, Math.max(PAUSE_MS, earned));
      this.#timer = setTimeout(() => this.refresh(), pause);
    }
    this.#changed();
  }

  #late() {
    this.error ??= LATE;
    this.#changed();
  }

  stop() {
    this.#turn += 1;
    clearTimeout(this.#timer);
  }

  forget() {
    this.data = this.error = null;
  }
}
