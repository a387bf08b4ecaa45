// A line chart with axes. Its text is HTML around the drawing, so that it keeps its size at any width.

import { dim, h } from "./dom.js";

const MOST_DOTS = 60;
const AXIS_CHARACTERS = 32;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Each of the `places` on the x axis has a `name`, and may have an `href`. Each of the `lines` has a value or null for every place.
export function chart(title, places, lines, format) {
  const drawn = Object.entries(lines).filter(([, values]) => values.some((value) => value !== null));
  const all = drawn.flatMap(([, values]) => values.filter((value) => value !== null));
  const latest = drawn[0]?.[1].findLast((value) => value !== null);
  const caption = h("figcaption", {}, title, drawn.length === 1 && h("strong", {}, format(latest)));
  if (!all.length) return h("figure", {}, caption, dim("Nothing so far."));

  const [least, most] = [all.reduce((one, other) => Math.min(one, other), 0), all.reduce((one, other) => Math.max(one, other), 0)];
  const top = most > least ? most : 1;
  const x = (place) => (100 * (place + 0.5)) / places.length;
  const y = (value) => (100 * (top - value)) / (top - least);
  const line = ([, values], number) => {
    const points = values.flatMap((value, place) => (value === null ? [] : [`${x(place)},${y(value)}`]));
    const dots = points.length <= MOST_DOTS ? points.map((point) => `M${point}h0`).join("") : "";
    return svg("g", { class: `line${number}` }, svg("polyline", { points: points.join(" ") }), svg("path", { d: dots }));
  };
  // A place takes its whole column, which is easier to hit than a point.
  const column = ({ name, href }, place) => {
    const values = drawn.filter(([, own]) => own[place] !== null).map(([label, own]) => `${drawn.length > 1 ? `${label} ` : ""}${format(own[place])}`);
    const area = svg("rect", { x: (100 * place) / places.length, width: 100 / places.length, height: 100 }, svg("title", {}, `${name}: ${values.join(", ")}`));
    return href ? svg("a", { href, tabindex: -1 }, area) : area;
  };
  const longest = places.reduce((most, { name }) => Math.max(most, name.length), 1);
  const every = Math.ceil(places.length / Math.max(Math.floor(AXIS_CHARACTERS / (longest + 2)), 1));
  const names = places.flatMap(({ name }, place) => ((places.length - 1 - place) % every ? [] : [svg("text", { x: `${x(place)}%`, y: 12 }, name.slice(-AXIS_CHARACTERS))]));
  const ticks = (className, labels) => h("div", { className }, labels.map((label) => h("small", {}, label)));
  return h(
    "figure",
    {},
    caption,
    h(
      "div",
      { className: "plot" },
      ticks("y", [top, (top + least) / 2, least].map((value) => format(value))),
      svg("svg", { class: "lines", viewBox: "0 0 100 100", preserveAspectRatio: "none" }, ...drawn.map(line), ...places.map(column)),
      svg("svg", { class: "x", width: "100%", overflow: "visible" }, ...names),
    ),
    Object.keys(lines).length > 1 && h("p", { className: "keys" }, drawn.map(([label], number) => h("small", { className: `line${number}` }, label))),
  );
}
