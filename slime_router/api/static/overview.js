import { badge, clock, count, h, load, report, row, table } from "./dom.js";

const REFRESH_MS = 2000;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const megabytes = (bytes) => `${count(bytes / 2 ** 20)} MB`;

const CHARTS = [
  ["Sampled tokens a second", (sample) => sample.sampled_tokens, count],
  ["Token hit rate", (sample) => (sample.prompt_tokens ? sample.reused_tokens / sample.prompt_tokens : null), percent],
  ["Resumes a second", (sample) => sample.resumes, count],
  ["Memory", (sample) => sample.bytes, megabytes],
];
const CAUSES = ["tokens_masked", "tokens_left_out", "unrecorded", "forks", "evicted", "dropped_from_disk"];

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function chart(history, [title, pick, format]) {
  const points = history.map((sample) => [sample.time, pick(sample)]).filter(([, value]) => value !== null);
  if (points.length < 2) return h("figure", {}, h("figcaption", {}, title), h("p", { className: "dim" }, "No data yet."));
  const [first, last, peak] = [points[0][0], points.at(-1)[0], Math.max(...points.map(([, value]) => value))];
  const line = points.map(([time, value]) => `${(100 * (time - first)) / (last - first)},${39 - (37 * value) / (peak || 1)}`);
  return h(
    "figure",
    {},
    h("figcaption", {}, title, h("strong", {}, format(points.at(-1)[1]))),
    svg("svg", { viewBox: "0 0 100 40", preserveAspectRatio: "none" }, svg("polyline", { points: line.join(" ") })),
    h("small", {}, `${clock(first)} to ${clock(last)}, peak ${format(peak)}`),
  );
}

function overview({ workers, stats, history }) {
  const tiles = {
    "Weight version": stats.weight_version,
    "In flight": count(stats.in_flight),
    Turns: count(stats.turns),
    Rollouts: count(stats.rollouts),
    "Token hit rate": percent(stats.hit_rate.tokens),
    "Resumes / aborts": `${count(stats.resumes)} / ${count(stats.aborts)}`,
    "Shards up": `${stats.shards.up} of ${stats.shards.total}`,
  };
  const fleet = workers.map((worker) =>
    row(
      worker.url,
      worker.worker_type,
      [badge(worker.state), worker.tokenizer_agrees === false && badge("tokenizer differs", "down"), worker.problem],
      `${worker.load} of ${worker.config.max_running_requests ?? "?"}`,
      worker.weight_version,
    ),
  );
  const causes = CAUSES.flatMap((name) =>
    Object.entries(stats[name])
      .filter(([, value]) => value)
      .map(([cause, value]) => row(name.replaceAll("_", " "), cause.replaceAll("_", " "), count(value))),
  );
  return [
    h("dl", {}, Object.entries(tiles).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))),
    h("section", { className: "charts" }, CHARTS.map((spec) => chart(history, spec))),
    h("h2", {}, "Workers"),
    fleet.length ? table(["URL", "Role", "State", "Load", "Version"], h("tbody", {}, fleet)) : "None is registered.",
    h("h2", {}, "Masked, left out or forked"),
    causes.length ? table(["What", "Why", "Count"], h("tbody", {}, causes)) : "Nothing so far.",
  ];
}

export async function showOverview(main, signal) {
  while (!signal.aborted) {
    await load("overview", signal).then((data) => main.replaceChildren(...overview(data)), report);
    await new Promise((wake) => setTimeout(wake, REFRESH_MS));
  }
}
