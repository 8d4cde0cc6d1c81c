// A minimal virtual DOM. Views describe elements, and `patchChildren` updates the document in place, so a re-render
// preserves focus, typed text and scroll position. Strings become text nodes or attribute values, never HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "use", "path", "rect", "circle", "polyline", "text"]);
const DOM_PROPERTIES = new Set(["value", "checked"]);
const renderedProperties = new WeakMap();
const renderedChildren = new WeakMap();

/**
 * Describe an element. `properties` are attributes, listeners such as `onclick`, or these:
 * - `key` identifies the element among its siblings when their order changes;
 * - `onmount(element)` runs once, after the element is in the document.
 * Children that are not elements, strings or non-empty arrays are omitted, which allows `condition && h(...)`.
 */
export const h = (tag, properties = {}, ...children) => ({ tag, properties, children });

export const div = (className, ...children) => h("div", { class: className }, ...children);

/** Make the children of `parent` match the descriptions in `children`. */
export function patchChildren(parent, children) {
  const previous = renderedChildren.get(parent) ?? new Map();
  const descriptions = new Map(flattenChildren(children, ""));
  for (const [key, node] of previous) if (!descriptions.has(key)) node.remove();
  const current = new Map();
  let cursor = parent.firstChild;
  for (const [key, description] of descriptions) {
    const node = previous.get(key) ?? createNode(description);
    current.set(key, node);
    if (node === cursor) cursor = node.nextSibling;
    else parent.insertBefore(node, cursor);
    if (typeof description === "string") {
      if (node.data !== description) node.data = description;
      continue;
    }
    patchChildren(node, description.children);
    patchProperties(node, description.properties);
    if (!previous.has(key)) description.properties.onmount?.(node);
  }
  renderedChildren.set(parent, current);
}

/** Yield `[key, description]`. The default key is the index path, so an omitted child does not shift its siblings. */
function* flattenChildren(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* flattenChildren(child, `${path}${index}.`);
    else if (child?.tag) yield [`${path}${child.properties.key ?? index}:${child.tag}`, child];
    else if (child && typeof child === "string") yield [`${path}${index}`, child];
  }
}

function createNode(description) {
  if (typeof description === "string") return document.createTextNode(description);
  const { tag } = description;
  return SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
}

function patchProperties(node, properties) {
  const previous = renderedProperties.get(node) ?? {};
  for (const name of Object.keys({ ...previous, ...properties })) {
    const value = properties[name];
    if (name === "key" || name === "onmount") continue;
    if (DOM_PROPERTIES.has(name) && node.matches("input, select")) {
      if (node[name] !== value) node[name] = value ?? "";
    } else if (value === previous[name]) continue;
    else if (name.startsWith("on")) {
      node.removeEventListener(name.slice(2), previous[name]);
      node.addEventListener(name.slice(2), value);
    } else if (value === false || value == null) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  renderedProperties.set(node, properties);
}

let renderPage;
let isRenderScheduled = false;

/** Register the function that renders the whole page, and schedule it. */
export function startRendering(render) {
  renderPage = render;
  scheduleRender();
}

/** Render once after the current task's state changes. */
export function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(() => {
    isRenderScheduled = false;
    renderPage?.();
  });
}
