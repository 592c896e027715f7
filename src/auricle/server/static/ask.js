// Questions about one recording. Each is asked with the conversation so far.

import { stream, toBase64 } from "./api.js";
import { element, formatBytes } from "./view.js";

export class Conversation {
  #messages = [];
  #audio;
  #about;
  #box;

  constructor(audio, about, box) {
    [this.#audio, this.#about, this.#box] = [audio, about, box];
    box.replaceChildren();
  }

  async ask(question, signal) {
    const asked = element("p", { className: "user", dir: "auto" }, question);
    const answer = element("p", { className: "assistant", dir: "auto" });
    // Newest first, below the form, so that a growing answer does not move the button that stops it.
    this.#box.prepend(asked, answer);
    const content = [{ type: "text", text: question }];
    const messages = [...this.#messages, { role: "user", content }];
    try {
      if (!this.#messages.length) content.unshift(await this.#audioPart());
      const body = JSON.stringify({ model: this.#about.model, messages, temperature: 0, stream: true });
      const headers = { "content-type": "application/json" };
      for await (const chunk of stream("v1/chat/completions", { body, headers, signal })) {
        answer.append(chunk.choices[0]?.delta.content ?? "");
      }
    } finally {
      // The model is told what the page shows, so an answer that was stopped counts as far as it got.
      if (answer.textContent) this.#messages = [...messages, { role: "assistant", content: answer.textContent }];
      else for (const node of [asked, answer]) node.remove();
    }
  }

  async #audioPart() {
    const mostBytes = (this.#about.max_json_bytes * 3) / 4;
    if (this.#audio.size > mostBytes) {
      throw new Error(`Only a recording of up to ${formatBytes(mostBytes)} can be asked about.`);
    }
    return { type: "input_audio", input_audio: { data: await toBase64(this.#audio) } };
  }
}
