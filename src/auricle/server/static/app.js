// Ties the page together. It shows one recording at a time, and a new one cancels the work on the last.

import { KeyNeeded, request, setKey, stream } from "./api.js";
import { Conversation } from "./ask.js";
import { watchMemory } from "./memory.js";
import { Dictation } from "./microphone.js";
import { Transcript } from "./transcript.js";
import { byId, element, formatBytes, formatClock, showError } from "./view.js";

const player = byId("player");
const downloads = document.querySelectorAll("[data-format]");
const transcript = new Transcript(byId("transcript"), playFrom);

/** What /about tells of the server. */
let about;
/** An AbortController each, while it is under way. */
let transcribing, asking;
let dictation, conversation;

async function connect() {
  const isFirst = !about;
  about = await (await request("about")).json();
  byId("model").textContent = `${about.model} · ${about.runs_on}`;
  byId("unlock").hidden = true;
  byId("workspace").hidden = false;
  if (!isFirst) return;
  const languages = Object.entries(about.languages).sort(([, a], [, b]) => a.localeCompare(b));
  byId("language").append(...languages.map(([code, name]) => new Option(name, code)));
  byId("language").hidden = !languages.length;
  watchMemory(about.on_gpu, () => transcribing || asking);
}

/** Runs what the user asked for, and tells them if it fails. */
async function attempt(action) {
  showError("");
  try {
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    showError(error.message);
    if (error instanceof KeyNeeded) {
      byId("unlock").hidden = false;
      byId("key").select();
    }
  }
}

/** `work` fills the transcript, and returns a note for the status line. */
async function transcribe(title, work) {
  transcribing?.abort();
  asking?.abort();
  const mine = (transcribing = new AbortController());
  transcript.clear();
  setRecording(null);
  byId("title").textContent = title;
  byId("result").hidden = false;
  refresh();
  let status = "Not finished.";
  try {
    const note = await work(mine.signal);
    status = `${transcript.files.txt ? "Done" : "No speech was heard"} · ${note}`;
  } finally {
    if (transcribing === mine) {
      transcribing = null;
      setStatus(status);
      refresh();
    }
  }
}

function transcribeFile(file) {
  if (file.size > about.max_upload_bytes) {
    throw new Error(`The file is larger than this server's limit of ${formatBytes(about.max_upload_bytes)}.`);
  }
  return transcribe(file.name, async (signal) => {
    setRecording(file);
    setStatus("Transcribing…");
    byId("progress").removeAttribute("value");
    for await (const event of stream("v1/audio/transcriptions", { body: formFor(file), signal })) {
      signal.throwIfAborted();
      show(event);
      if (event.type === "transcript.text.done") return formatClock(event.duration) + damage(event.skipped);
      if (Number.isFinite(player.duration)) byId("progress").value = event.end / player.duration;
    }
    throw new Error("The server stopped before the end of the recording.");
  });
}

function formFor(file) {
  const form = new FormData();
  form.set("response_format", "verbose_json");
  form.set("timestamp_granularities[]", about.times_words ? "word" : "segment");
  form.set("stream", "true");
  form.set("stream_subtitles", "true");
  if (byId("language").value) form.set("language", byId("language").value);
  form.set("file", file);
  return form;
}

function damage(skipped) {
  const spans = skipped?.map(({ start, end }) => `${formatClock(start)} to ${end ? formatClock(end) : "the end"}`);
  return spans ? ` · damaged and left out: ${spans.join(", ")}` : "";
}

/** The last transcript stays until the browser has granted the microphone. */
async function dictate() {
  const mine = (dictation = new Dictation());
  try {
    await mine.open();
    await transcribe("Microphone", (signal) => listen(mine, signal));
  } finally {
    mine.close();
    if (dictation === mine) dictation = null;
    refresh();
  }
}

async function listen(source, signal) {
  setStatus("Connecting…");
  try {
    await source.run({
      language: byId("language").value,
      signal,
      onListening: () => setStatus("Listening… the text comes at each pause."),
      onLevel: (peak) => (byId("level").value = Math.sqrt(peak)),
      onEvent: (event) => {
        if (event.error) showError(`A part could not be transcribed. ${event.error.message}`);
        show(event);
        if (event.delta) transcript.scrollToEnd();
      },
    });
    return formatClock(source.seconds);
  } finally {
    if (transcribing?.signal === signal && source.seconds) setRecording(source.toWav());
  }
}

function stopDictating() {
  dictation.stop();
  dictation = null;
  if (transcribing) setStatus("Finishing…");
  refresh();
}

async function ask() {
  const question = byId("question").value;
  const mine = (asking = new AbortController());
  byId("question").value = "";
  refresh();
  try {
    await conversation.ask(question, mine.signal);
  } catch (error) {
    if (!mine.signal.aborted) byId("question").value ||= question;
    throw error;
  } finally {
    asking = null;
    refresh();
  }
}

function show(event) {
  transcript.add(event);
  refresh();
}

function setStatus(text) {
  byId("status").textContent = text;
}

function setRecording(audio) {
  URL.revokeObjectURL(player.src);
  if (audio) player.src = URL.createObjectURL(audio);
  else player.removeAttribute("src");
  player.load();
  conversation = audio && about.answers_questions ? new Conversation(audio, about, byId("conversation")) : null;
  refresh();
}

/** Brings the controls into line with what is going on. */
function refresh() {
  const hasText = Boolean(transcript.files.txt);
  for (const button of downloads) button.disabled = !hasText;
  player.hidden = !player.src || Boolean(player.error);
  byId("hint").hidden = !hasText || player.hidden;
  byId("cancel").hidden = byId("progress").hidden = !transcribing || Boolean(dictation);
  byId("level").hidden = !dictation;
  byId("record").textContent = dictation ? "Stop" : "Speak";
  byId("record").classList.toggle("recording", Boolean(dictation));
  byId("ask").hidden = !conversation;
  byId("ask").querySelector("button").textContent = asking ? "Stop" : "Ask";
}

function playFrom(seconds) {
  attempt(async () => {
    if (!player.src) throw new Error("Stop the microphone to play the recording back.");
    if (player.error) throw new Error("This browser cannot play this kind of file.");
    player.currentTime = seconds;
    await player.play();
  });
}

function markWhilePlaying() {
  transcript.mark(player.currentTime);
  if (!player.paused) requestAnimationFrame(markWhilePlaying);
}

function download(format) {
  const text = format === "txt" ? `${transcript.files.txt.trimEnd()}\n` : transcript.files[format];
  const name = `${byId("title").textContent.replace(/(?<=.)\.[^.]*$/, "")}.${format}`;
  const link = element("a", { href: URL.createObjectURL(new Blob([text])), download: name });
  link.click();
  URL.revokeObjectURL(link.href);
}

function take(files) {
  if (!about || !files.length) return;
  attempt(() => {
    if (files.length > 1) throw new Error("Drop one file at a time.");
    return transcribeFile(files[0]);
  });
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  attempt(() => connect().then(() => byId("choose").focus()));
});
byId("choose").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", ({ target }) => {
  take([...target.files]);
  target.value = ""; // Choosing the same file again is a change too.
});
byId("record").addEventListener("click", () => (dictation ? stopDictating() : attempt(dictate)));
byId("cancel").addEventListener("click", () => {
  transcribing?.abort();
  byId("choose").focus();
});
byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (asking) asking.abort();
  else if (byId("question").value.trim()) attempt(ask);
});
for (const button of downloads) button.addEventListener("click", () => download(button.dataset.format));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("source").classList.toggle("over", type === "dragover");
    if (type === "drop") take(event.dataTransfer.files);
  });
}
player.addEventListener("play", markWhilePlaying);
player.addEventListener("seeking", () => transcript.mark(player.currentTime));
player.addEventListener("error", refresh);

attempt(connect);
