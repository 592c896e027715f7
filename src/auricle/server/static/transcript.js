// The transcript on the page. It is one tab stop, and the arrow keys move within it.

import { element, formatClock } from "./view.js";

export class Transcript {
  /** What there is to download, by file extension. The server writes the subtitles. */
  files;
  /** Each is a word, or a whole segment where the model cannot time words: {node, start}. */
  #spans;
  #box;
  #tabStop;
  #current;

  constructor(box, playFrom) {
    this.#box = box;
    this.clear();
    box.addEventListener("click", ({ target }) => {
      const span = this.#spans[target.dataset.index];
      if (!span) return;
      this.#moveTabStop(span.node);
      // Dragging across words is for copying them.
      if (getSelection().isCollapsed) playFrom(span.start);
    });
    box.addEventListener("keydown", (event) => {
      const span = this.#spans[event.target.dataset.index];
      if (!span || event.altKey || event.ctrlKey || event.metaKey) return;
      const neighbour = this.#neighbour(span.node, event.key);
      if (neighbour) this.#moveTabStop(neighbour).focus();
      else if (event.key === "Enter" || event.key === " ") playFrom(span.start);
      else return;
      event.preventDefault();
    });
  }

  clear() {
    this.files = { txt: "", srt: "", vtt: "" };
    this.#spans = [];
    this.#tabStop = this.#current = null;
    this.#box.replaceChildren();
  }

  /** Takes an event of a streamed transcription or of a realtime session. */
  add(event) {
    this.files.srt += event.subtitles?.srt ?? "";
    this.files.vtt += event.subtitles?.vtt ?? "";
    if (event.delta) this.#addSegment(event);
    // The end of a turn is the end of a line.
    if (event.transcript) this.files.txt += "\n";
  }

  scrollToEnd() {
    this.#box.scrollTop = this.#box.scrollHeight;
  }

  /** Marks what was said last by that time. */
  mark(seconds) {
    // A player may land a hair before where it was sent.
    const node = this.#spans.findLast(({ start }) => start <= seconds + 0.005)?.node;
    if (node === this.#current) return;
    const wasInSight = this.#current && this.#overshoot(this.#current) === 0;
    this.#current?.removeAttribute("aria-current");
    node?.setAttribute("aria-current", "true");
    // A reader who has scrolled away is left there.
    if (node && wasInSight) this.#box.scrollTop += Math.ceil(this.#overshoot(node));
    this.#current = node;
  }

  #addSegment({ delta, start, words }) {
    this.files.txt += delta;
    const line = element("p", { dir: "auto" });
    let rest = delta.trim();
    for (const timed of words?.length ? words : [{ word: rest, start }]) {
      // What lies between two words is a space in some scripts and nothing in others.
      const offset = rest.indexOf(timed.word);
      line.append(rest.slice(0, offset), this.#newSpan(timed));
      rest = rest.slice(offset + timed.word.length);
    }
    this.#box.append(element("div", {}, element("time", {}, formatClock(start)), line));
  }

  #newSpan({ word, start }) {
    const node = element("span", { role: "button", tabIndex: -1 }, word);
    node.dataset.index = this.#spans.push({ node, start }) - 1;
    return this.#tabStop ? node : this.#moveTabStop(node);
  }

  #moveTabStop(node) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    node.tabIndex = 0;
    this.#tabStop = node;
    return node;
  }

  #neighbour(node, key) {
    const index = Number(node.dataset.index);
    const row = node.closest("div");
    const forward = getComputedStyle(node).direction === "rtl" ? -1 : 1;
    return {
      ArrowRight: this.#spans[index + forward]?.node,
      ArrowLeft: this.#spans[index - forward]?.node,
      ArrowDown: row.nextElementSibling?.querySelector("span"),
      ArrowUp: row.previousElementSibling?.querySelector("span"),
      Home: this.#spans[0].node,
      End: this.#spans.at(-1).node,
    }[key];
  }

  /** By how many pixels the node lies below the box's visible part, or above it if negative. */
  #overshoot(node) {
    const [inner, outer] = [node.getBoundingClientRect(), this.#box.getBoundingClientRect()];
    return Math.max(0, inner.bottom - outer.bottom) || Math.min(0, inner.top - outer.top);
  }
}
