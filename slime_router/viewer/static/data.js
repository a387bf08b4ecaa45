// Asking the router, and saying so when it does not answer or something is wrong with the run.

import { clock, count, counted, update } from "./dom.js";

const HEARTBEAT_MS = 2000;
const SILENCE_MS = 8000;
const RETRY_MS = 1000;

const show = (id, text) => Object.assign(document.getElementById(id), { hidden: !text, textContent: text || "" });

// From the origin, since a URL that holds a key cannot be fetched.
const urlOf = (path, parameters) => `${location.origin}/ui/data/${path}?${new URLSearchParams(parameters)}`;

export const pause = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

export function report(error) {
  if (error?.name !== "AbortError") show("error", error?.message);
}

// A router that is away is asked again until it is back. The heartbeat says so meanwhile.
async function fetched(url, signal) {
  for (;;) {
    try {
      const response = await fetch(url, { signal });
      return [response, await response.text()];
    } catch {
      signal.throwIfAborted();
      await pause(RETRY_MS);
    }
  }
}

export async function load(path, parameters, signal) {
  const [response, text] = await fetched(urlOf(path, parameters), signal);
  const content = response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : {};
  if (!response.ok) throw new Error(content.error?.message ?? `The router answered ${response.status}.`);
  const gaps = [
    content.pending > 0 && `Still reading ${counted(content.pending, "rollout")}, so this page is not complete yet.`,
    content.missing_shards > 0 && `This page lacks the rollouts of ${count(content.missing_shards)} of the shards.`,
    content.no_groups && `This page lacks the groups: ${content.no_groups}.`,
  ];
  report(null);
  show("pending", gaps.filter(Boolean).join(" "));
  return content;
}

// Draws now, and again every so often. Back returns to where the reader left by a link.
export async function keepDrawing(main, signal, path, parameters, draw, every) {
  let place = history.state?.scrollY;
  main.addEventListener("click", () => history.replaceState({ scrollY }, ""), { signal });
  while (!signal.aborted) {
    const data = await load(path, parameters, signal).catch(report);
    if (data && !signal.aborted) update(main, draw(data).flat(2).filter(Boolean));
    if (data && !signal.aborted && place) scrollTo(0, place);
    if (data) place = null;
    await pause(data?.pending ? 500 : every);
  }
}

export async function heartbeat() {
  let heard = Date.now() / 1000;
  for (;;) {
    try {
      const { notices } = await (await fetch(urlOf("notices"), { signal: AbortSignal.timeout(SILENCE_MS) })).json();
      show("notices", notices.join("\n"));
      heard = Date.now() / 1000;
      show("offline", "");
    } catch {
      show("offline", `The router has not answered since ${clock(heard)}, so these figures are old.`);
    }
    document.body.classList.toggle("old", !document.getElementById("offline").hidden);
    await pause(HEARTBEAT_MS);
  }
}
