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

export const table = (className, headings, body) =>
  h("table", { className }, h("thead", {}, h("tr", {}, headings.map((heading) => h("th", {}, heading)))), body);

export const tiles = (values) =>
  h("dl", {}, Object.entries(values).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", { title: value }, value))));

// A long text is one line, and whole in its tooltip.
export const clipped = (...children) => {
  const element = h("div", { className: "clipped" }, ...children);
  return Object.assign(element, { title: element.textContent });
};

export const count = (value) => value?.toLocaleString("en", { maximumFractionDigits: 1 });

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const figure = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 3 });

export const percent = (share) => (share === null || share === undefined ? null : `${(100 * share).toFixed(1)}%`);

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

export const date = (seconds) => new Date(seconds * 1000).toLocaleString("sv");

export function address(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => present(value))).toString();
  return `#/${path}${query && "?"}${query}`;
}

export const link = (path, parameters, ...children) => h("a", { href: address(path, parameters) }, ...children);

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Each point is an x, a value, and a name for that x.
export function chart(title, allPoints, format) {
  const points = allPoints.filter(([, value]) => value !== null);
  const caption = h("figcaption", {}, title, points.length > 0 && h("strong", {}, format(points.at(-1)[1])));
  if (points.length < 2) return h("figure", {}, caption, h("p", { className: "dim" }, "Too little data for a chart."));
  const values = points.map(([, value]) => value);
  const [first, last, least, most] = [points[0], points.at(-1), Math.min(...values), Math.max(...values)];
  const floor = Math.min(least, 0);
  const line = points.map(([x, value]) => `${(100 * (x - first[0])) / (last[0] - first[0])},${39 - (37 * (value - floor)) / (most - floor || 1)}`);
  return h(
    "figure",
    {},
    caption,
    svg("svg", { viewBox: "0 0 100 40", preserveAspectRatio: "none" }, svg("polyline", { points: line.join(" ") })),
    h("small", {}, `${first[2]} to ${last[2]}, peak ${format(most)}`),
  );
}

export function eventList(events) {
  if (!events.length) return h("p", { className: "dim" }, "None so far.");
  const lines = events.toReversed().map((event) => row(date(event.time), badge(event.kind), clipped(event.text)));
  return table("events", ["Time", "Event", "What happened"], h("tbody", {}, lines));
}
