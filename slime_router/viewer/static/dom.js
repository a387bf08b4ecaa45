// Building the page. Strings only ever become text nodes, because model output is untrusted.

const present = (child) => child !== null && child !== undefined && child !== false && child !== "";

export function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat(3).filter(present));
  return element;
}

export const words = (name) => name.replaceAll("_", " ");

export const badge = (name, kind = name) => h("span", { className: `badge ${kind}` }, words(name));

export const row = (...cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell ?? "–")));

// A table that is too wide scrolls, so that no number is ever cut.
export const table = (className, headings, body) =>
  h("div", { className: "scrolls" }, h("table", { className }, h("thead", {}, h("tr", {}, headings.map((heading) => h("th", {}, heading)))), body));

// Gives a parent these children by changing only what differs, so that a selection and the focus stay.
export function update(parent, children) {
  children.forEach((child, place) => {
    const old = parent.childNodes[place];
    if (!old) return parent.append(child);
    if (old.nodeType !== Node.ELEMENT_NODE || old.nodeName !== child.nodeName) return old.isEqualNode(child) || old.replaceWith(child);
    for (const name of old.getAttributeNames()) if (!child.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of child.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    update(old, [...child.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const tiles = (values) =>
  h("dl", {}, Object.entries(values).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

// A long text is one line, and whole in its tooltip.
export const clipped = (...children) => {
  const element = h("div", { className: "clipped" }, ...children);
  return Object.assign(element, { title: element.textContent });
};

const NAMES_END = 14;

// A long name loses its middle, since names often differ only at the end.
export const named = (text) =>
  text.length <= 2 * NAMES_END ? text : h("span", { className: "named" }, h("span", {}, text.slice(0, -NAMES_END)), h("span", {}, text.slice(-NAMES_END)));

export const count = (value) => value?.toLocaleString("en", { maximumFractionDigits: 1 });

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

const MOST_DIGITS = 12;

// With at least that many digits, and with all those that it takes not to pass for a whole number or for one of the `others`.
export function figure(value, digits = 3, others = []) {
  if (value === null || value === undefined) return null;
  const rounded = (number) => Number(number.toPrecision(digits));
  const misleads = () => Number.isInteger(rounded(value)) || others.some((other) => other !== value && other !== null && rounded(other) === rounded(value));
  while (digits < MOST_DIGITS && rounded(value) !== value && misleads()) digits += 1;
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}

export const reward = (value, others) => figure(value, 6, others);

export const duration = (seconds) => (seconds < 120 ? `${Math.round(seconds)} s` : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${count(seconds / 3600)} h`);

export const percent = (share) => (share === null || share === undefined ? null : `${(100 * share).toFixed(1)}%`);

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

export const date = (seconds) => new Date(seconds * 1000).toLocaleString("sv");

export function address(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => present(value))).toString();
  return `#/${path}${query && "?"}${query}`;
}

export const link = (path, parameters, ...children) => h("a", { href: address(path, parameters) }, ...children);

export const dim = (...children) => h("p", { className: "dim" }, ...children);

export function eventList(events) {
  if (!events.length) return dim("None so far.");
  const lines = events.toReversed().map((event) => row(date(event.time), badge(event.kind), h("div", { className: "wraps" }, event.text)));
  return table("events", ["Time", "Event", "What happened"], h("tbody", {}, lines));
}
