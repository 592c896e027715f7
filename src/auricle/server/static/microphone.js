// The microphone, sent to a realtime session and kept for playing back.

import { openSocket } from "./api.js";

const RATE = 24000;
const CHUNK_SAMPLES = RATE / 20;
const REFUSALS = {
  NotAllowedError: "The browser does not let this page use the microphone; allow it in the site's settings.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened; another program may be using it.",
};

export class Dictation {
  #chunks = [];
  #media;
  #context;
  #socket;
  #isStopping = false;

  /** Asks for the microphone. Whatever follows, `close` gives it back. */
  async open() {
    if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only over HTTPS or on localhost.");
    this.#context = new AudioContext();
    this.#media = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
      throw new Error(REFUSALS[error.name] ?? `The microphone cannot be used: ${error.message}`);
    });
    this.#media.getTracks()[0].onended = () => this.stop();
    await this.#context.audioWorklet.addModule("static/capture.js");
  }

  /** Resolves after `stop`, once every turn has its transcript. */
  run({ language, signal, onListening, onLevel, onEvent }) {
    return new Promise((resolve, reject) => {
      signal.throwIfAborted();
      signal.addEventListener("abort", () => reject(signal.reason));
      if (this.#isStopping) return resolve();
      let failure = "The server did not open a live session; it may be full or out of reach.";
      let unfinishedTurns = 0;
      let isCleared = false;
      this.#socket = openSocket("v1/realtime");
      this.#socket.onclose = () => reject(new Error(failure));
      this.#socket.onopen = () => {
        failure = "The connection to the server was lost.";
        if (this.#isStopping) return resolve();
        this.#configure(language);
        this.#capture(onLevel);
        onListening();
      };
      this.#socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        const kind = event.type.split(".").at(-1);
        if (kind === "error" && event.error.code !== "input_audio_buffer_commit_empty") {
          return reject(new Error(event.error.message));
        }
        if (kind === "committed") unfinishedTurns += 1;
        if (kind === "completed" || kind === "failed") unfinishedTurns -= 1;
        if (kind !== "error") onEvent(event);
        isCleared ||= kind === "cleared";
        if (isCleared && !unfinishedTurns) resolve();
      };
    });
  }

  stop() {
    if (this.#isStopping) return;
    this.#isStopping = true;
    this.#releaseMicrophone();
    this.#send("input_audio_buffer.commit");
    // Its answer comes after the last turn is announced, and so tells that no more will be.
    this.#send("input_audio_buffer.clear");
  }

  close() {
    this.#isStopping = true;
    this.#releaseMicrophone();
    this.#context?.close();
    if (this.#socket) {
      this.#socket.onopen = this.#socket.onmessage = null;
      this.#socket.close();
    }
  }

  get seconds() {
    return (this.#chunks.length * CHUNK_SAMPLES) / RATE;
  }

  /** Exactly the samples that the server heard, so its times are this file's. */
  toWav() {
    const bytes = 2 * CHUNK_SAMPLES * this.#chunks.length;
    const [u16, u32] = [(...values) => Uint16Array.from(values), (...values) => Uint32Array.from(values)];
    const format = [u32(16), u16(1, 1), u32(RATE, 2 * RATE), u16(2, 16)];
    const header = ["RIFF", u32(36 + bytes), "WAVEfmt ", ...format, "data", u32(bytes)];
    return new Blob([...header, ...this.#chunks], { type: "audio/wav" });
  }

  #configure(language) {
    const include = ["timestamps", "subtitles"].map((name) => `item.input_audio_transcription.${name}`);
    const audio = { input: { transcription: { language: language || null } } };
    this.#send("session.update", { session: { type: "transcription", include, audio } });
  }

  #capture(onLevel) {
    const node = new AudioWorkletNode(this.#context, "capture", {
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { rate: RATE, chunkSamples: CHUNK_SAMPLES },
    });
    node.port.onmessage = ({ data: chunk }) => {
      if (this.#isStopping) return;
      this.#chunks.push(chunk);
      const audio = btoa(String.fromCharCode(...new Uint8Array(chunk.buffer)));
      this.#send("input_audio_buffer.append", { audio });
      onLevel(Math.max(...chunk) / 32767);
    };
    // The node puts out silence, but only what leads to the speakers is sure to run.
    this.#context.createMediaStreamSource(this.#media).connect(node).connect(this.#context.destination);
  }

  #send(type, fields = {}) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #releaseMicrophone() {
    for (const track of this.#media?.getTracks() ?? []) track.stop();
  }
}
