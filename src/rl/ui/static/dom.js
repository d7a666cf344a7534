// What every view uses. Text reaches the page only through `h`, as text nodes, so it is never read as HTML.

export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  fill(element, children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

// Leaves the element alone while its data is the same, so that a selection or a click survives a refresh.
export function update(element, data, render) {
  const key = JSON.stringify(data);
  if (element.shown === key) return;
  const focused = element.contains(document.activeElement) && identity(document.activeElement);
  fill(element, render(data));
  element.shown = key;
  [...element.querySelectorAll("a, button, input, summary")].find((each) => identity(each) === focused)?.focus();
}

const identity = (control) => `${control.tagName} ${control.ariaLabel ?? control.textContent}`;

export async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("No answer from `rl ui`. Is it still running? Jobs go on without it.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export const get = async (name, query = {}) => (await request(`/api/${name}?${new URLSearchParams(query)}`)).json();
export const post = async (name, body, signal) =>
  (await request(`/api/${name}`, { method: "POST", body: JSON.stringify(body), signal })).json();

export function notify(error) {
  Object.assign(document.getElementById("notice"), { hidden: !error, textContent: error?.message ?? "" });
}

// Now, and every two seconds for as long as the element is on the page.
export async function poll(element, refresh, failed = false) {
  if (!element.isConnected) return;
  const error = await refresh().then(() => null, (error) => error);
  if (error || failed) notify(error);
  setTimeout(() => poll(element, refresh, Boolean(error)), 2000);
}

export function button(label, action, style = "") {
  const element = h(`button${style}`, { type: "button" }, label);
  element.onclick = async () => {
    element.disabled = true;
    notify(null);
    await Promise.resolve().then(action).catch(notify);
    element.disabled = false;
  };
  return element;
}

export const working = (text, cancel) => h("div.row", {}, h("progress"), h("span.soft", {}, text), cancel && button("Cancel", cancel));
export const link = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
export const badge = (state) => h(`span.state.${state}`, {}, state);

// A value that would round to 0 gets two digits of its own.
export function number(value, digits = 3) {
  if (value == null) return "–";
  return value && Math.abs(value) < 10 ** -digits ? value.toPrecision(2) : value.toFixed(digits);
}

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function table(titles, rows) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  return h("table", {}, row("th", titles), rows.map((cells) => row("td", cells)));
}

export function tabs(entries, current) {
  const tab = ([key, title, href]) => h("a", { href, ariaCurrent: key === current ? "page" : null }, title);
  return h("div.tabs", {}, entries.map(tab));
}

export function verdict({ env, good, text, example }, when) {
  const title = h("b", {}, `${env}, ${when}: `);
  return h(`div.box.${good ? "good" : "warn"}`, {}, title, text, example && h("pre", {}, example));
}

export async function save(response) {
  const download = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
