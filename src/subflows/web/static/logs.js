// The log of every attempt. The page holds one stretch of it, so its end is as near as its start, however long it is.
import { el, empty, fill, textBlock, update } from "./dom.js";
import { go, place } from "./place.js";
import { moment, timeOfDay } from "./words.js";

const LOGS_AT_ONCE = 1000;
const LOGS_KEPT = 3000;
const LOG_END = Number.MAX_SAFE_INTEGER;

function logLine({ number, time, path, text, attempt }) {
  const node = attempt
    ? el("div.divider", null, `Attempt ${attempt}, from ${moment(time)}`)
    : el("div", null, el("time", { title: moment(time) }, timeOfDay(time)), path && el("bdi", null, path), textBlock(text, "span"));
  return Object.assign(node, { number });
}

export function logsTab(page) {
  const savedAs = `log ${page.id}`;
  const saved = Number(sessionStorage.getItem(savedAs) ?? (page.run.live ? LOG_END : 0));
  let find = place().find ?? "";
  let after = 0; // how far the log has been read
  let top = 0;
  let isReturning = false; // from another tab, which loses the position
  let isFollowing = saved === LOG_END;
  let wanted = isFollowing ? { before: LOG_END, replaces: true } : { after: saved, replaces: true };

  const ask = (stretch) => ((wanted = stretch), load());
  const jump = (toEnd) => ask(toEnd ? { before: LOG_END, replaces: true } : { after: 0, replaces: true });
  const earlier = el("button", { hidden: true, onclick: () => ask({ before: lines.firstChild?.number ?? after + 1 }) }, "Show earlier");
  const later = el("button", { hidden: true, onclick: () => ask({ after }) }, "Show more");
  const lines = el("div.logs", { role: "log" });
  const nothing = el("div");
  const sheet = el("div.sheet.logs-sheet", { tabindex: 0, onscroll: notePosition, onkeydown }, earlier, lines, later, nothing);
  const search = el("input", {
    type: "search", placeholder: "Search the log", "aria-label": "Search the log",
    oninput: () => go({ find: search.value.trim() }, { replace: true }),
  });
  const ends = el("div.actions", null,
    el("button", { onclick: () => jump(false) }, "Go to the start"),
    el("button", { onclick: () => jump(true) }, "Go to the end"),
  );
  const node = el("div.timeline", null, el("div.toolbar", null, ends, search), sheet);

  function onkeydown(event) {
    if (event.key !== "Home" && event.key !== "End") return;
    event.preventDefault();
    jump(event.key === "End");
  }

  const firstInView = () => [...lines.children].find((line) => line.offsetTop + line.offsetHeight > sheet.scrollTop);

  function notePosition() {
    if (!sheet.clientHeight) return;
    top = sheet.scrollTop;
    isFollowing = later.hidden && sheet.scrollHeight - top - sheet.clientHeight < 8;
    const isAtStart = earlier.hidden && top === 0;
    sessionStorage.setItem(savedAs, isAtStart ? 0 : isFollowing ? LOG_END : (firstInView()?.number ?? 1) - 1);
  }

  const keepPosition = () => (sheet.scrollTop = isFollowing ? sheet.scrollHeight : top);

  async function read() {
    const asked = wanted;
    if (!asked && !later.hidden) return null;
    const { replaces, ...stretch } = asked ?? { after };
    return { asked, replaces, ...stretch, ...(await page.source.logs(page.id, { ...stretch, find, limit: LOGS_AT_ONCE })) };
  }

  // Adds lines at one end and drops any that are too many at the other. What is in view stays where it is.
  function add(found, isEarlier) {
    const anchor = firstInView();
    const offset = anchor?.offsetTop;
    lines[isEarlier ? "prepend" : "append"](...found.lines.map(logLine));
    while (lines.childElementCount > LOGS_KEPT) {
      (isEarlier ? lines.lastChild : lines.firstChild).remove();
      (isEarlier ? later : earlier).hidden = false;
      if (isEarlier) after = lines.lastChild.number;
    }
    (isEarlier ? earlier : later).hidden = !found.more;
    if (anchor?.isConnected) top += anchor.offsetTop - offset;
  }

  const load = page.loader("logs", read, (found) => {
    if (!found || found.asked !== wanted) return;
    wanted = null;
    if (sheet.scrollTop !== top) notePosition(); // its scroll event is yet to come
    const isEarlier = found.before != null;
    if (!found.asked && found.more && isFollowing) return jump(true);
    const isFull = lines.childElementCount + found.lines.length > LOGS_KEPT;
    if (!found.asked && !isFollowing && isFull) return void (later.hidden = false);
    if (found.replaces) {
      fill(lines);
      [top, isFollowing, later.hidden, earlier.hidden] = [0, isEarlier, true, !found.after];
    } else if (found.asked) {
      isFollowing = false;
    }
    if (found.replaces || !isEarlier) after = found.next;
    add(found, isEarlier);
    const advice = ["Lines from ", el("code", null, "ctx.log"), ", and what a script prints, show here."];
    update(nothing, !lines.firstChild && earlier.hidden && (find ? empty("No line matches", "Change the search to see more.") : empty("No logs", advice)));
    keepPosition();
    notePosition();
  });

  function refresh() {
    const asked = place().find ?? "";
    if (search.value.trim() !== asked) search.value = asked;
    if (isReturning) keepPosition();
    isReturning = false;
    if (asked === find) return load();
    find = asked;
    return jump(isFollowing && page.run.live);
  }

  new ResizeObserver(() => isFollowing && keepPosition()).observe(sheet);
  return { node, refresh, scroll: { leave: () => (isReturning = true) } };
}
