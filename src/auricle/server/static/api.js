// Calls to the server. Every address is relative, so the page works under any root path.

const KEY_ITEM = "auricle-key";

export class KeyNeeded extends Error {}

export function setKey(key) {
  sessionStorage.setItem(KEY_ITEM, key.trim());
}

export async function request(path, options = {}) {
  const headers = { ...options.headers };
  const key = sessionStorage.getItem(KEY_ITEM);
  // A header is bytes, and the server compares the key's UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await inWords(fetch(path, { ...options, headers }), "The server cannot be reached.");
  if (response.ok) return response;
  if (response.status === 401) throw new KeyNeeded(key ? "The server does not accept that key." : "");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** The events of a streamed answer. One that reports an error is thrown. */
export async function* stream(path, options) {
  const response = await request(path, { method: "POST", ...options });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await inWords(reader.read(), "The connection to the server was lost.");
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export function openSocket(path) {
  const url = new URL(path, document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const key = sessionStorage.getItem(KEY_ITEM);
  // A browser can send a key only as a subprotocol, which may hold few kinds of punctuation.
  const offer = key && encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, ["realtime", ...(offer ? [`openai-insecure-api-key.${offer}`] : [])]);
}

export function toBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error("The file cannot be read."));
    reader.readAsDataURL(blob);
  });
}

/** A browser says "Failed to fetch" whatever went wrong. */
async function inWords(promise, message) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error(message);
  }
}
