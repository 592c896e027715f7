// The memory plan and what is in use, read from /metrics.

import { request } from "./api.js";
import { byId, element, formatBytes } from "./view.js";

const BUSY_MS = 1000;
const IDLE_MS = 5000;
const SAMPLE = /^auricle:(used_bytes|planned_part_bytes)\{(?:part="(.*)",)?place="(\w+)"\} (\S+)$/gm;

export async function watchMemory(onGpu, isBusy) {
  const bars = onGpu ? { "GPU memory": ["device"], "Host memory": ["host"] } : { Memory: ["device", "host"] };
  let readAt = -Infinity;
  for (;;) {
    if (!document.hidden && (isBusy() || performance.now() - readAt >= IDLE_MS)) {
      readAt = performance.now();
      byId("memory").replaceChildren(...(await draw(bars)));
    }
    await new Promise((resolve) => setTimeout(resolve, BUSY_MS));
  }
}

async function draw(bars) {
  let text;
  try {
    text = await (await request("metrics")).text();
  } catch {
    return [element("p", { className: "quiet" }, "The server is not reporting its memory.")];
  }
  const samples = [...text.matchAll(SAMPLE)].map(([, , part, place, bytes]) => ({ part, place, bytes: +bytes }));
  return Object.entries(bars).flatMap(([title, places]) =>
    drawBar(title, samples.filter(({ place }) => places.includes(place))),
  );
}

function drawBar(title, samples) {
  const total = (some) => some.reduce((sum, { bytes }) => sum + bytes, 0);
  const parts = samples.filter(({ part }) => part);
  const [planned, used] = [total(parts), total(samples.filter(({ part }) => !part))];
  const summary = `${formatBytes(used)} in use of ${formatBytes(planned)} planned`;
  const labels = parts.map(({ part, bytes }) => `${part} ${formatBytes(bytes)}`);
  const blocks = labels.map((label) => element("div", { title: label }));
  blocks.forEach((block, index) => (block.style.flexGrow = (100 * parts[index].bytes) / planned));
  const filled = element("div");
  filled.style.width = `${(100 * used) / planned}%`;
  return [
    element("div", { className: "heading" }, element("h2", {}, title), element("p", { className: "quiet" }, summary)),
    element(
      "div",
      { role: "img", ariaLabel: summary },
      element("div", { className: "plan" }, ...blocks),
      element("div", { className: "use" }, filled),
    ),
    element(
      "ul",
      { className: "legend quiet" },
      ...labels.map((label) => element("li", {}, label)),
      element("li", { className: "used" }, "in use"),
    ),
  ];
}
