// Describes elements, and patches the page to match, so that a refresh keeps focus and typed text.
// A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();

let wantsFocus = null;

/** `h("a.button", {href}, "text")`. The properties are optional; `key` names a child that moves. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const given = children[0]?.constructor === Object ? children.shift() : {};
  const { key, ...props } = given;
  const names = [...classes, props.class].filter(Boolean).join(" ");
  return new Description(tag, key, { ...props, class: names || null }, flatten(children, ""));
}

class Description {
  constructor(tag, key, props, children) {
    Object.assign(this, { tag, key, props, children });
  }
}

// A child without a key is known by its place in the call, which an absent sibling does not shift.
function flatten(children, path) {
  return children.flatMap((child, index) => {
    const place = `${path}/${index}`;
    if (Array.isArray(child)) return flatten(child, place);
    if (child == null || child === false) return [];
    if (!(child instanceof Description)) return [{ id: place, child: String(child) }];
    return [{ id: `${child.tag} ${child.key == null ? place : `=${child.key}`}`, child }];
  });
}

export function draw(parent, ...children) {
  const restoreFocus = rememberFocus();
  patchChildren(parent, flatten(children, ""));
  restoreFocus();
  // A browser honours `autofocus` only once for each document.
  wantsFocus?.focus({ preventScroll: true });
  wantsFocus = null;
}

/** Returns what gives the focus back, or to the nearest part of the page that is still there. */
export function rememberFocus() {
  const path = [];
  for (let at = document.activeElement; at && at !== document.body; at = at.parentElement) {
    path.push(at);
  }
  return () => {
    const nearest = path.find((element) => element.isConnected && !element.disabled);
    if (!nearest || nearest === document.activeElement) return;
    if (nearest !== path[0] && nearest.tabIndex < 0) nearest.tabIndex = -1;
    nearest.focus({ preventScroll: true });
  };
}

/** For what a page shows apart from its data and its address. */
export const redraw = () => dispatchEvent(new Event("redraw"));

export const textOf = (child) =>
  child instanceof Description ? child.children.map((each) => textOf(each.child)).join("") : child;

function patchChildren(parent, children) {
  const wanted = new Set(children.map(({ id }) => id));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const id = drawn.get(node)?.id;
    if (wanted.has(id) && !kept.has(id)) kept.set(id, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const { id, child } of children) {
    const node = kept.get(id) ?? create(parent, child);
    kept.delete(id);
    if (typeof child !== "string") {
      patchProps(node, drawn.get(node)?.props ?? {}, child.props);
      patchChildren(node, child.children);
      if (child.props.autofocus && !drawn.has(node)) wantsFocus = node;
    } else if (node.data !== child) {
      node.data = child;
    }
    drawn.set(node, { id, props: child.props });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(parent, child) {
  if (typeof child === "string") return document.createTextNode(child);
  const graphic = child.tag === "svg" || parent.namespaceURI === SVG;
  return graphic ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function patchProps(element, before, after) {
  for (const name of Object.keys({ ...before, ...after })) {
    const value = after[name];
    if (value === before[name]) continue;
    if (name.startsWith("on")) element[name] = value ?? null;
    else if (name.startsWith("--")) element.style.setProperty(name, value ?? "");
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
}
