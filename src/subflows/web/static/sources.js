// Where the views get their data: the server, or the snapshot in an exported file.
import { parse } from "./words.js";

export const ROWS_ON_A_PAGE = 50; // of costs and of wrong cases, as the server gives them

async function request(path, query = {}, options = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const response = await fetch(`api/runs${path}?${new URLSearchParams(given)}`, options).catch(() => {
    throw new Error("The server does not answer. If subflows ui was started again, open the address that it printed.");
  });
  const text = await response.text();
  if (response.ok) return parse(text);
  const said = text.startsWith("{") ? parse(text).error : `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(said), { isLasting: response.status === 400 || response.status === 404 });
}

export const server = {
  live: true,
  runs: (query) => request("", query),
  run: (id) => request(`/${id}`),
  rows: (id, query) => request(`/${id}/rows`, query),
  job: (id, index) => request(`/${id}/jobs/${index}`),
  logs: (id, after, limit) => request(`/${id}/events`, { type: "log,emit,run.started", after, limit }),
  costs: (id, under, offset) => request(`/${id}/costs`, { under, offset }),
  changes: (id, query) => request(`/${id}/changes`, query),
  evaluation: (id) => request(`/${id}/evaluation`),
  wrong: (id, variant, offset) => request(`/${id}/wrong`, { variant, offset }),
  download: (id, format) => `api/runs/${id}/export?format=${format}`,
  workflow: (id) => request(`/${id}/workflow`),
  values: (id) => request(`/${id}/values`, { text: 1 }),
  artifact: (id, sha256) => `api/runs/${id}/artifacts/${sha256}`,
  act: (id, action, body) => request(`/${id}/${action}`, {}, { method: "POST", body: JSON.stringify(body) }),

  // A browser allows six connections to a server, so a hidden tab gives its own up.
  follow(id, signal, changed, lost) {
    let stream;
    const connect = () => {
      stream?.close();
      if (document.hidden || signal.aborted) return;
      stream = new EventSource(`api/runs/${id}/stream`);
      stream.onmessage = (message) => changed(parse(message.data));
      stream.onerror = () => {
        stream.close();
        lost();
        setTimeout(connect, 1000);
      };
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
      const fits = (job) => ({ reused: job.reused, again: job.reason })[status] ?? job.state === status;
      const wanted = (job) => (!status || fits(job)) && job.path.toLowerCase().includes(path.toLowerCase());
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

    async logs(id, after, limit) {
      const events = snapshot.logs.filter((event) => event.number > after).slice(0, limit);
      return { events, next: events.at(-1)?.number ?? after };
    },

    artifact(id, sha256) {
      if (!(sha256 in snapshot.contents)) return null;
      const content = () => Uint8Array.from(atob(snapshot.contents[sha256]), (letter) => letter.charCodeAt(0));
      return (addresses[sha256] ??= URL.createObjectURL(new Blob([content()], { type: "application/octet-stream" })));
    },
  };
}
