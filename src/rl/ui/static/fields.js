// The form's controls. Each writes to the draft at once, and shows under itself what is wrong with its value.

import { h, notify, request } from "./dom.js";
import { draft } from "./draft.js";
import { findProblems } from "./problems.js";

const TYPING_PAUSE_MS = 250;
let timer;
let latest = 0;

export const redraw = () => dispatchEvent(new Event("hashchange"));

export async function showProblems() {
  const asked = ++latest;
  const problems = await findProblems();
  if (asked !== latest) return;
  for (const note of document.querySelectorAll(".problem")) note.remove();
  for (const element of document.querySelectorAll("[data-field]")) {
    const problem = problems.find(({ field }) => field === element.dataset.field);
    element.ariaInvalid = problem ? "true" : null;
    if (problem) element.parentElement.append(h("span.problem", { role: "alert" }, problem.text));
  }
}

// What is no number stays text, and is refused. A browser's own number field would read 0,001 as 1.
const asNumber = (text) => (text && Number.isFinite(Number(text)) ? Number(text) : text);

export function control(key, tag = "input", properties = {}, ...children) {
  const element = h(tag, properties, ...children);
  element.dataset.field = key;
  element.value = draft[key];
  element.oninput = () => {
    draft[key] = element.inputMode === "decimal" ? asNumber(element.value.trim()) : element.value;
    clearTimeout(timer);
    timer = setTimeout(() => showProblems().catch(notify), TYPING_PAUSE_MS);
  };
  return element;
}

export const field = (label, element, hint) => h("label.field", {}, label, element, hint && h("span.soft", {}, hint));
export const count = (key, properties) => control(key, "input", { inputMode: "decimal", ...properties });
export const choice = (key, entries, onchange = redraw) =>
  control(key, "select", { onchange }, entries.map(([value, text]) => h("option", { value }, text)));

export function uploader(kind, accept, limit, take) {
  const input = h("input", { type: "file", accept, multiple: kind === "document" });
  input.onchange = async () => {
    const failures = [];
    input.after(h("progress", { ariaLabel: "Uploading" }));
    for (const file of input.files) {
      try {
        if (file.size > limit) throw new Error(`${file.name} is larger than the limit of ${limit / 2 ** 20} MiB.`);
        const query = new URLSearchParams({ kind, name: file.name });
        take(await (await request(`/api/upload?${query}`, { method: "POST", body: file })).json());
      } catch (error) {
        failures.push(error.message);
      }
    }
    redraw();
    if (failures.length) notify(new Error(failures.join("\n")));
  };
  return input;
}
