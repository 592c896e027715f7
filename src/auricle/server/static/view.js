// Text reaches the page only through `element` and `textContent`, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

export function formatBytes(bytes) {
  if (bytes < 2 ** 20) return `${Math.round(bytes / 2 ** 10)} KiB`;
  return bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(2)} GiB`;
}

export function formatClock(seconds) {
  const twoDigits = (count) => String(Math.floor(count % 60)).padStart(2, "0");
  const minutes = Math.floor(seconds / 60);
  const front = minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${twoDigits(minutes)}`;
  return `${front}:${twoDigits(seconds)}`;
}
