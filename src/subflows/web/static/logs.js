// The log of every attempt. An ended run's is read a page at a time, and a live run's is followed at its end.
import { el, empty, textBlock, update } from "./dom.js";
import { scroller } from "./place.js";
import { moment, pretty, timeOfDay } from "./words.js";

const LOGS_AT_ONCE = 1000;
const LOGS_KEPT = 20000;

export function logsTab(page) {
  const lines = el("div.logs", { role: "log" });
  const tail = el("div.actions");
  const nothing = el("div");
  const node = el("div.sheet.logs-sheet", { tabindex: 0 }, lines, tail, nothing);
  const scroll = scroller(node);
  let after = 0;
  let attempts = 0;
  let hasRead = false;
  let hasMore = false;
  let wantsMore = true;
  let wantsEnd = page.run.live && !scroll.saved();

  function lineFor({ type, time, path, data }) {
    if (type === "run.started") return ++attempts > 1 && el("div.divider", null, `Attempt ${attempts}, from ${moment(time)}`);
    const text = type === "emit" ? `${data.name}: ${pretty(data.value)}` : data.message;
    return el("div", null, el("time", { title: moment(time) }, timeOfDay(time)), path && el("bdi", null, path), textBlock(text, "span"));
  }

  const read = async () => (wantsMore || wantsEnd || !hasMore) && page.source.logs(page.id, after, LOGS_AT_ONCE);

  const refresh = page.loader("logs", read, (found) => {
    if (!found) return scroll.restore();
    const isAtEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 8;
    wantsEnd ||= isAtEnd && !hasMore && hasRead;
    hasRead = true;
    after = found.next;
    hasMore = found.events.length === LOGS_AT_ONCE;
    lines.append(...found.events.map(lineFor).filter(Boolean));
    wantsMore = hasMore && scroll.saved() > node.scrollHeight - node.clientHeight;
    if (!wantsMore) scroll.restore();
    if (wantsEnd) {
      while (lines.childElementCount > LOGS_KEPT) lines.firstChild.remove();
      node.scrollTop = node.scrollHeight;
    }
    wantsEnd &&= hasMore;
    const more = (label, act) => el("button", { onclick: () => (act(), refresh()) }, label);
    update(tail, hasMore && [more("Show more", () => (wantsMore = true)), more("Go to the end", () => (wantsEnd = true))]);
    const advice = ["Lines from ", el("code", null, "ctx.log"), ", and what a script prints, show here."];
    update(nothing, !lines.firstChild && empty("No logs", advice));
    if (wantsMore || wantsEnd) refresh();
  });
  return { node, refresh, scroll };
}
