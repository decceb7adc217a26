// Changed lines, and the files of a patch. The server has told headers from lines, so a line's first character says what it is.
import { el } from "./dom.js";
import { count, plural } from "./words.js";

const LINE_KINDS = { "+": "added", "-": "removed", "@": "note", "\\": "note" };
const UNFOLDED_LINES = 300; // a longer patch starts as a list of its files

// Neighbours of one kind share an element, so a long file needs few.
export function diffBlock(lines) {
  const block = el("pre.text.diff");
  for (const line of lines) {
    const kind = LINE_KINDS[line[0]] ?? "same";
    if (block.lastChild?.dataset.line !== kind) block.append(el("span", { "data-line": kind }, new Text()));
    block.lastChild.firstChild.appendData(`${line}\n`);
  }
  return block;
}

function fileBlock({ old: before, new: after, is_binary: isBinary, modes, lines }, open) {
  const note = (text, state) => text && el("small", { "data-state": state }, text);
  const marked = (mark) => lines.filter((line) => line[0] === mark).length;
  const [added, removed, stays] = [marked("+"), marked("-"), before !== null && after !== null];
  return el("details.file", { open, "data-key": `${before} ${after}` },
    el("summary", null,
      el("bdi", null, stays && before !== after ? `${before} → ${after}` : (after ?? before)),
      note(before === null && "new"),
      note(after === null && "deleted"),
      note(stays && modes[0] !== modes[1] && `mode ${modes.join(" → ")}`),
      note(isBinary && "binary"),
      note(added > 0 && `+${count(added)}`, "completed"),
      note(removed > 0 && `−${count(removed)}`, "failed"),
    ),
    lines.length ? diffBlock(lines) : el("p.aside", null, "It has no lines to show."),
  );
}

export function changedFiles(files) {
  const isShort = files.reduce((sum, file) => sum + file.lines.length, 0) <= UNFOLDED_LINES;
  return [el("p.aside", null, plural(files.length, "file")), files.map((file) => fileBlock(file, isShort && file.lines.length > 0))];
}
