// Where the views get their data: the server, or the snapshot in an exported file.
import { caseless, parse } from "./words.js";

export const ROWS_ON_A_PAGE = 50; // of costs and of wrong cases, as the server gives them
export const LOST = "The server does not answer, so what is shown may be out of date. If subflows ui was started again, open its new address.";
const SILENCE_MS = 10_000;

// Reads are given up when the server falls silent. An action never is, since trying it again might do it twice.
let reads = new AbortController();
const inTime = () => ({ signal: AbortSignal.timeout(SILENCE_MS) });

async function request(path, query = {}, options = { signal: reads.signal }) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  let response, text;
  try {
    response = await fetch(`api/runs${path}?${new URLSearchParams(given)}`, options);
    text = await response.text();
  } catch {
    throw new Error(LOST);
  }
  if (response.ok) return parse(text);
  const said = text.startsWith("{") ? parse(text).error : `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(said), { isLasting: response.status === 400 || response.status === 404 });
}

export const server = {
  live: true,
  runs: (query) => request("", query, inTime()),
  run: (id) => request(`/${id}`),
  rows: (id, query) => request(`/${id}/rows`, query),
  job: (id, index) => request(`/${id}/jobs/${index}`),
  logs: (id, query) => request(`/${id}/logs`, query),
  costs: (id, under, offset) => request(`/${id}/costs`, { under, offset }),
  changes: (id, query) => request(`/${id}/changes`, query),
  evaluation: (id) => request(`/${id}/evaluation`),
  wrong: (id, variant, offset) => request(`/${id}/wrong`, { variant, offset }),
  download: (id, format) => `api/runs/${id}/export?format=${format}`,
  workflow: (id) => request(`/${id}/workflow`),
  values: (id) => request(`/${id}/values`, { text: 1 }),
  artifact: (id, sha256) => `api/runs/${id}/artifacts/${sha256}`,
  act: (id, action, body, query) => request(`/${id}/${action}`, query, { method: "POST", body: JSON.stringify(body) }),

  // A browser allows six connections to a server, so a hidden tab gives its own up.
  follow(id, signal, changed, lost) {
    let stream, timer;
    const next = (work, delay) => (clearTimeout(timer), (timer = setTimeout(work, delay)));
    const giveUp = () => {
      stream.close();
      lost();
      next(connect, 1000);
    };
    const onSilence = () => {
      reads.abort();
      reads = new AbortController();
      giveUp();
    };
    const heard = () => next(onSilence, SILENCE_MS);
    const connect = () => {
      stream?.close();
      clearTimeout(timer);
      if (document.hidden || signal.aborted) return;
      stream = new EventSource(`api/runs/${id}/stream`);
      stream.onmessage = (message) => (heard(), changed(parse(message.data)));
      stream.addEventListener("beat", heard);
      stream.onerror = giveUp;
      heard();
    };
    document.addEventListener("visibilitychange", connect, { signal });
    signal.addEventListener("abort", connect);
    connect();
  },
};

export function fromSnapshot(snapshot) {
  const addresses = {};
  return {
    live: false,
    only: snapshot.run.id,
    run: async () => snapshot.run,
    workflow: async () => snapshot.workflow,
    values: async () => snapshot.values,
    evaluation: async () => snapshot.evaluation,
    follow() {},

    async costs(id, under, offset) {
      const level = Object.hasOwn(snapshot.costs, under) ? snapshot.costs[under] : { parts: [], total: 0 };
      return { ...level, parts: level.parts.slice(offset, offset + ROWS_ON_A_PAGE), models: snapshot.models };
    },

    async wrong(id, variant, offset) {
      return snapshot.wrong[snapshot.evaluation.variants.findIndex(({ name }) => name === variant)].slice(offset, offset + ROWS_ON_A_PAGE);
    },

    async rows(id, { offset, limit, status, path = "", fold }) {
      const fits = (job) => ({ reused: job.reused, again: job.reason, new: !(job.reused || job.reason || job.has_jobs || job.state === "queued") })[status] ?? job.state === status;
      const wanted = (job) => (!status || fits(job)) && caseless(job.path).includes(caseless(path));
      const toggled = (fold ?? "").split(",").filter(Boolean).map(Number);
      const isFolded = (job) => toggled.includes(job.index) !== (!status && !path && job.items?.started > 50);
      const matches = []; // with the subflows above them, last first
      for (const job of snapshot.jobs.toReversed()) {
        if (wanted(job) || job.depth < matches.at(-1)?.depth) matches.push(job);
      }
      const jobs = [];
      for (const job of matches.reverse()) {
        const above = jobs.at(-1);
        if (!(above?.folded && job.depth > above.depth)) jobs.push({ ...job, folded: isFolded(job) });
      }
      return { total: jobs.length, offset, jobs: jobs.slice(offset, offset + limit) };
    },

    async job(id, index) {
      const job = snapshot.jobs.find((job) => job.index === index);
      if (!job) throw new Error(`${id} has no job ${index}.`);
      return job;
    },

    async logs(id, { after = 0, before = Infinity, find, limit }) {
      const fits = ({ number, path, text }) => number > after && number < before && caseless(`${path ?? ""} ${text}`).includes(caseless(find));
      const found = snapshot.logs.filter(fits);
      const lines = before === Infinity ? found.slice(0, limit) : found.slice(-limit);
      return { lines, more: found.length > limit, next: lines.at(-1)?.number ?? after };
    },

    artifact(id, sha256) {
      if (!(sha256 in snapshot.contents)) return null;
      const content = () => Uint8Array.from(atob(snapshot.contents[sha256]), (letter) => letter.charCodeAt(0));
      return (addresses[sha256] ??= URL.createObjectURL(new Blob([content()], { type: "application/octet-stream" })));
    },
  };
}
