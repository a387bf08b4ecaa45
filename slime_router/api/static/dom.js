// Building the page. Strings only ever become text nodes, because model output is untrusted.

export function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child !== null && child !== false && child !== ""));
  return element;
}

export const badge = (text, kind = text) => h("span", { className: `badge ${kind}` }, text);

export const row = (...cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell ?? "–")));

export const table = (headings, body) =>
  h("table", {}, h("thead", {}, h("tr", {}, headings.map((heading) => h("th", {}, heading)))), body);

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

export function report(error) {
  if (error?.name === "AbortError") return;
  Object.assign(document.getElementById("error"), { hidden: !error, textContent: error?.message ?? "" });
}

export async function load(path, signal) {
  // From the origin, since a URL that holds a key cannot be fetched.
  const response = await fetch(`${location.origin}/ui/data/${path}`, { signal });
  const content = await response.json();
  if (!response.ok) throw new Error(content.error.message);
  report(null);
  return content;
}
