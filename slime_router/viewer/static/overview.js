import { chart } from "./chart.js";
import { keepDrawing } from "./data.js";
import { badge, clipped, clock, count, counted, dim, duration, eventList, figure, h, link, named, percent, row, table, tiles, words } from "./dom.js";

const REFRESH_MS = 2000;
const LATEST_EVENTS = 5;
const megabytes = (bytes) => `${count(bytes / 2 ** 20)} MB`;

const CHARTS = [
  ["Sampled tokens a second", (sample) => sample.sampled_tokens, count],
  ["Token hit rate", (sample) => (sample.prompt_tokens ? sample.reused_tokens / sample.prompt_tokens : null), percent],
  ["Resumes a second", (sample) => sample.resumes, count],
  ["Memory", (sample) => sample.bytes, megabytes],
];
const CAUSES = ["tokens_masked", "tokens_left_out", "unrecorded", "forks", "evicted", "dropped_from_disk"];

const workerRow = (worker) =>
  row(
    clipped(worker.url),
    worker.engine,
    worker.frozen_model ? `frozen: ${worker.frozen_model}` : worker.worker_type,
    h("div", { className: "wraps" }, badge(worker.state), worker.tokenizer_agrees === false && badge("tokenizer differs", "down"), worker.problem),
    `${worker.load} of ${worker.config.max_running_requests ?? "?"}`,
    clipped(worker.weight_version),
    percent(worker.cached_share),
    count(worker.waiting),
  );

function whom({ waiting_for: running, missing }) {
  const names = running.map((session) => session ?? "a rollout without a session");
  return clipped([...names, missing > 0 && `${counted(missing, "member")} that never began`].filter(Boolean).join(", "));
}

const groupRow = (group) =>
  row(clipped(link("group", { name: group.group_id }, named(`${group.group_id}`))), duration(group.age), `${group.rewarded} of ${group.size}`, count(group.failed), whom(group));

const episodeRow = (one) =>
  row(
    clipped(link(`rollouts/${one.rollout_id}`, {}, named(one.session_id))),
    one.group_id === null ? null : clipped(named(`${one.group_id}`)),
    duration(one.age),
    one.suspended ? "suspended" : one.in_flight ? "generating" : `idle for ${duration(one.idle)}`,
  );

const unscoredIn = (stats) => Object.values(stats.frozen_models).reduce((sum, model) => sum + model.unscored_rollouts, 0);

// The first thing that holds up the groups which a reader has asked for.
function standing(reader, { backlog, stats, workers }) {
  if (!reader.wanted) return reader.lag ? `It has ${counted(reader.lag, "rollout")} to read.` : "It has read all that there is.";
  const causes = [
    [stats.shards.up < stats.shards.total, "a shard does not answer"],
    [backlog.disk_full, "the store cannot write"],
    [backlog.paused_seconds, "the fleet is paused"],
    [!workers.some((worker) => worker.is_healthy && !worker.frozen_model), "no worker can serve"],
    [unscoredIn(stats), `a teacher has ${counted(unscoredIn(stats), "rollout")} to score`],
    [backlog.open_groups, `${counted(backlog.open_groups, "group")} lack${backlog.open_groups === 1 ? "s" : ""} members, with ${counted(stats.in_flight, "request")} in flight`],
    [true, "no group is being played"],
  ];
  return `It waits for ${counted(reader.wanted, "group")}: ${causes.find(([holds]) => holds)[1]}.`;
}

const readerRow = (one, data) =>
  row(clipped(one.name), one.train ? one.reads : `${one.reads} of evaluations`, h("div", { className: "wraps" }, standing(one, data)), count(one.lag), duration(one.idle));

function waiting(data) {
  const { backlog, stats } = data;
  const unscored = unscoredIn(stats);
  const readers = h("tbody", {}, backlog.readers.map((one) => readerRow(one, data)));
  const room = Math.max(Math.min(stats.max_disk_bytes - stats.disk_bytes, stats.disk_room_bytes), 0);
  return [
    h("h2", {}, "What a trainer waits for"),
    h("section", {}, backlog.readers.length ? table("readers", ["Reader", "Reads", "Now", "Rollouts not passed", "Last read"], readers) : dim("No reader has asked for rollouts.")),
    tiles({
      "Groups that it wants": count(backlog.wanted_groups),
      "Open groups": count(backlog.open_groups),
      "Undelivered rollouts": count(backlog.undelivered_rollouts),
      "Room in the store": megabytes(room),
      "Fleet paused for": backlog.paused_seconds ? duration(backlog.paused_seconds) : "–",
      ...(unscored && { "Waiting for a teacher": count(unscored) }),
    }),
    h("section", {}, backlog.groups.length > 0 && table("open-groups", ["Oldest open groups", "Age", "Rewarded", "Failed", "Waiting for"], h("tbody", {}, backlog.groups.map(groupRow)))),
    h("section", {}, backlog.episodes?.length > 0 && table("episodes", ["Oldest open episodes", "Group", "Age", "Now"], h("tbody", {}, backlog.episodes.map(episodeRow)))),
  ];
}

function live({ workers, stats, history }) {
  const causes = CAUSES.flatMap((name) =>
    Object.entries(stats[name])
      .filter(([, value]) => value)
      .map(([cause, value]) => row(words(name), words(cause), count(value))),
  );
  const headings = ["URL", "Engine", "Role", "State", "Load", "Version", "Cached", "Waiting"];
  const moments = history.map((sample) => ({ name: clock(sample.time) }));
  return [
    h("h2", {}, "Since this router started"),
    tiles({
      "Weight version": stats.weight_version,
      "In flight": count(stats.in_flight),
      Waiting: count(stats.waiting),
      "Mean wait": `${figure(stats.mean_admission_wait_seconds)} s`,
      "Workers' cached share": stats.worker_prompt_tokens ? percent(stats.worker_cached_share) : "–",
      "Token hit rate": stats.prompt_tokens ? percent(stats.hit_rate.tokens) : "–",
      "Resumes / aborts": `${count(stats.resumes)} / ${count(stats.aborts)}`,
      "Shards up": `${stats.shards.up} of ${stats.shards.total}`,
    }),
    h("section", { className: "charts" }, CHARTS.map(([title, pick, format]) => chart(title, moments, { [title]: history.map(pick) }, format))),
    h("h2", {}, "Workers"),
    workers.length ? table("workers", headings, h("tbody", {}, workers.map(workerRow))) : h("p", {}, "None is registered."),
    h("h2", {}, "Masked, left out or forked since the start"),
    causes.length ? table("", ["What", "Why", "Count"], h("tbody", {}, causes)) : dim("Nothing so far."),
  ];
}

const overview = (data) => [
  data.stats && waiting(data),
  h("h2", {}, data.stats ? "Recorded and kept" : `The store ${data.folder}, read-only`),
  tiles({
    Rollouts: count(data.totals.rollouts),
    Rewarded: count(data.totals.rewarded),
    Failed: link("rollouts", { status: "failed" }, count(data.totals.failed)),
    Turns: count(data.totals.turns),
    "Sampled tokens": count(data.totals.sampled),
  }),
  data.stats && live(data),
  h("h2", {}, "Latest events"),
  eventList(data.events.slice(-LATEST_EVENTS)),
];

export const showOverview = ({ main, signal }) => keepDrawing(main, signal, "overview", {}, overview, REFRESH_MS);
