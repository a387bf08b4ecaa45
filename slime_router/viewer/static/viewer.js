// The address holds the whole state, and every change of state is a change of address.

import { heartbeat, report } from "./data.js";
import { showGroup } from "./group.js";
import { showHealth } from "./health.js";
import { showOverview } from "./overview.js";
import { showRollout } from "./rollout.js";
import { showRollouts } from "./rollouts.js";

const PAGES = { "": showOverview, health: showHealth, rollouts: showRollouts, group: showGroup };

let leaving = new AbortController();
let current = null;

function route(event) {
  const [path, query] = location.hash.split("?");
  const [, section = "", id] = path.split("/");
  const parameters = Object.fromEntries(new URLSearchParams(query));
  // A page may set `follow`, to take new parameters without being drawn again.
  if (event?.type === "hashchange" && current?.path === path && current.follow?.(parameters)) return;
  leaving.abort();
  leaving = new AbortController();
  current = { path, id, parameters, signal: leaving.signal, main: document.querySelector("main") };
  current.main.replaceChildren();
  scrollTo(0, 0);
  report(null);
  const tab = `#/${section === "group" ? "rollouts" : section}`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === tab ? "page" : null;
  (id ? showRollout : (PAGES[section] ?? showOverview))(current).catch(report);
}

history.scrollRestoration = "manual"; // A page is empty until its data has come.
addEventListener("hashchange", route);
route();
heartbeat();
