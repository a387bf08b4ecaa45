import { chart } from "./chart.js";
import { keepDrawing } from "./data.js";
import { address, clipped, count, counted, dim, eventList, figure, h, link, percent, row, table, words } from "./dom.js";

const REFRESH_MS = 5000;
const LATEST_VERSIONS = 200;
const OUTCOMES = ["timeout", "overflow", "failed"];
const MOST_PARTS = 12;
const HEADINGS = ["Version", "Rollouts", "Reward", "Evaluation", "Length", "Truncated", "Uninformative", "Identical", "Staleness", "Outcomes", "Tokens that do not train"];

function untrained({ untrained, sampled }) {
  const causes = Object.entries(untrained).sort(([, one], [, other]) => other - one);
  const total = causes.reduce((sum, [, tokens]) => sum + tokens, 0);
  if (!total) return "none";
  return [h("div", {}, percent(total / sampled)), causes.map(([cause, tokens]) => h("small", {}, `${count(tokens)} ${words(cause)}`))];
}

function versionRow(one, search) {
  const own = { ...search, ...(one.version ? { newest: one.version } : { no_turn: true }) };
  const outcomes = Object.entries(one.outcomes).map(([outcome, number]) => h("small", {}, link("rollouts", { ...own, outcome }, `${count(number)} ${outcome}`)));
  return row(
    clipped(link("rollouts", own, one.version || "unknown")),
    [count(one.rollouts), one.dropped > 0 && h("div", {}, h("small", {}, `${count(one.dropped)} no longer stored`))],
    figure(one.reward),
    figure(one.evaluation),
    count(one.length && Math.round(one.length)),
    percent(one.truncated),
    percent(one.uninformative),
    one.an_identical_group ? link("group", one.an_identical_group, percent(one.identical)) : percent(one.identical),
    figure(one.staleness),
    h("div", { className: "causes" }, outcomes),
    h("div", { className: "causes" }, untrained(one)),
  );
}

function charts(all, search) {
  const versions = all.filter((one) => one.version);
  const places = (more = {}) => versions.map(({ version }) => ({ name: version, href: address("rollouts", { ...search, newest: version, ...more }) }));
  const of = (name) => versions.map((one) => one[name]);
  const share = (outcome) => versions.map((one) => (one.rollouts ? (one.outcomes[outcome] ?? 0) / one.rollouts : null));
  const parts = [...new Set(versions.flatMap((one) => Object.keys(one.parts)))];
  const sets = [...new Set(versions.flatMap((one) => Object.keys(one.task_sets)))];
  const worstFirst = places({ sort: "reward", ascending: true });
  const toIdentical = places().map((place, at) => (versions[at].an_identical_group ? { ...place, href: address("group", versions[at].an_identical_group) } : place));
  return [
    h(
      "section",
      { className: "charts" },
      chart("Mean reward", worstFirst, { training: of("reward"), evaluation: of("evaluation") }, figure),
      sets.slice(0, MOST_PARTS).map((name) => chart(`Mean reward: ${name}`, worstFirst, { [name]: versions.map((one) => one.task_sets[name] ?? null) }, figure)),
      chart("Mean length", places({ sort: "length" }), { length: of("length") }, count),
      chart("Truncated", places({ status: "truncated" }), { truncated: of("truncated") }, percent),
      chart("Bad endings", worstFirst, Object.fromEntries(OUTCOMES.map((outcome) => [outcome, share(outcome)])), percent),
      chart("Uninformative groups", places(), { uninformative: of("uninformative") }, percent),
      chart("Groups of identical replies", toIdentical, { identical: of("identical") }, percent),
      chart("Sampled tokens a rollout", places({ sort: "sampled" }), { "groups that trained": of("taken_length"), "skipped groups": of("skipped_length") }, count),
      parts.slice(0, MOST_PARTS).map((name) => chart(`Reward part: ${name}`, worstFirst, { [name]: versions.map((one) => one.parts[name] ?? null) }, figure)),
    ),
    parts.length > MOST_PARTS && dim(`${counted(parts.length - MOST_PARTS, "more part")} of the reward are not charted.`),
    sets.length > MOST_PARTS && dim(`${counted(sets.length - MOST_PARTS, "more set")} of tasks are not charted.`),
  ];
}

function health({ versions, events, size }, { all, ...search }) {
  const about = Object.entries(search).map(([name, value]) => (name === "metadata" ? value : `${name.replace("metadata.", "")}=${value}`));
  const shown = (all ? versions : versions.slice(-LATEST_VERSIONS)).toReversed();
  const forgotten = events[0]?.earlier ?? 0;
  return [
    h("h2", {}, about.length ? `${about.join(", ")}, by weight version` : "By weight version"),
    charts(versions, search),
    versions.length ? table("health", HEADINGS, h("tbody", {}, shown.map((one) => versionRow(one, search)))) : h("p", {}, "No rollout so far."),
    shown.length < versions.length && h("p", {}, link("health", { ...search, all: true }, `Show all ${count(versions.length)} versions`)),
    dim(
      "A rollout counts under its newest version, and its staleness is the updates between its oldest token and its newest. ",
      "A group is uninformative if all its rewards are equal. Many with identical replies betray a shared seed or a greedy worker. ",
      about.length ? "Only rollouts that are still stored count here. " : "The figures of groups are of those that are still stored. ",
      size === null && "No trainer has read groups here, so a group is all the rollouts with its name.",
    ),
    !about.length && [h("h2", {}, "Events"), eventList(events), forgotten > 0 && dim(`The ${count(forgotten)} before these are no longer kept.`)],
  ];
}

export function showHealth({ main, signal, parameters }) {
  const { all, ...search } = parameters;
  return keepDrawing(main, signal, "health", search, (data) => health(data, parameters), REFRESH_MS);
}
