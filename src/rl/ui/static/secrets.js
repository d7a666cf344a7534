// Variables for jobs. The server never sends a value back.

import { button, fill, get, h, post, table } from "./dom.js";

export async function secrets(page) {
  const list = h("div");
  const show = (names) => {
    const cells = (name) => [name, "••••••", button("Remove", async () => show(await post("secret", { name })))];
    fill(list, names.length ? table(["Name", "Value", ""], names.map(cells)) : h("p.soft", {}, "None is set."));
  };
  const name = h("input", { placeholder: "HF_TOKEN" });
  const value = h("input", { type: "password", autocomplete: "off" });
  const set = async () => {
    show(await post("secret", { name: name.value, value: value.value }));
    name.value = value.value = "";
  };
  const about = "Jobs that start from now on get these variables. They win over env_file, and are never shown again.";
  const fields = [h("label.field", {}, "Name", name), h("label.field", {}, "Value", value)];
  fill(page, h("h1", {}, "Secrets"), h("div.card.form", {}, h("p", {}, about), list, fields, button("Set", set, ".main")));
  show(await get("secrets"));
}
