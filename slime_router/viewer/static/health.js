import { keepDrawing } from "./data.js";
import { chart, clipped, count, eventList, figure, h, link, percent, row, table, words } from "./dom.js";

const REFRESH_MS = 10000;
const CHARTS = [
  ["Mean reward", "reward", figure],
  ["Mean length", "length", count],
  ["Truncated", "truncated", percent],
  ["Uninformative groups", "uninformative", percent],
];
const HEADINGS = ["Version", "Rollouts", "Reward", "Evaluation", "Length", "Truncated", "Uninformative", "Staleness", "Tokens that do not train"];

function untrained({ untrained, sampled }) {
  const causes = Object.entries(untrained).sort(([, one], [, other]) => other - one);
  const total = causes.reduce((sum, [, tokens]) => sum + tokens, 0);
  if (!total) return "none";
  return [h("div", {}, percent(total / sampled)), causes.map(([cause, tokens]) => h("small", {}, `${count(tokens)} ${words(cause)}`))];
}

const versionRow = (one) =>
  row(
    clipped(link("rollouts", { version: one.version.replace(/ \(epoch \d+\)$/, "") }, one.version)),
    count(one.rollouts),
    figure(one.reward),
    figure(one.evaluation),
    count(one.length && Math.round(one.length)),
    percent(one.truncated),
    percent(one.uninformative),
    figure(one.staleness),
    h("div", { className: "causes" }, untrained(one)),
  );

function health({ versions, events }) {
  const points = (name) => versions.map((one, place) => [place, one[name], one.version]);
  return [
    h("h2", {}, "By weight version"),
    h("section", { className: "charts" }, CHARTS.map(([title, name, format]) => chart(title, points(name), format))),
    versions.length ? table("health", HEADINGS, h("tbody", {}, versions.toReversed().map(versionRow))) : h("p", {}, "No rollout so far."),
    h(
      "p",
      { className: "dim" },
      "A rollout counts under its newest version, and its staleness is the updates between its oldest token and its newest. ",
      "A group is uninformative if all its rewards are equal.",
    ),
    h("h2", {}, "Events"),
    eventList(events),
  ];
}

export const showHealth = ({ main, signal }) => keepDrawing(main, signal, "health", {}, health, REFRESH_MS);
