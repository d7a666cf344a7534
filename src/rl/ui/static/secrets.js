// Variables for jobs. The server never sends a value back.

import { button, fill, get, h, post, table } from "./dom.js";

export async function secrets(page) {
  const list = h("div");
  const show = (names) => {
    const remove = async (name) => confirm(`Remove ${name}? Its value cannot be got back.`) && show(await post("secret", { name }));
    const cells = (name) => [name, "••••••", button("Remove", () => remove(name))];
    fill(list, names.length ? table(["Name", "Value", ""], names.map(cells)) : h("p.soft", {}, "None is set."));
  };
  const name = h("input", { placeholder: "HF_TOKEN" });
  const value = h("input", { type: "password", autocomplete: "off" });
  const set = async () => {
    show(await post("secret", { name: name.value, value: value.value }));
    name.value = value.value = "";
  };
  const setButton = button("Set", set, ".main");
  for (const input of [name, value]) input.onkeydown = ({ key }) => key === "Enter" && setButton.click();
  const about = "Jobs that start from now on get these variables. They win over env_file, and are never shown again.";
  const fields = [h("label.field", {}, "Name", name), h("label.field", {}, "Value", value)];
  fill(page, h("h1", {}, "Secrets"), h("div.card.form", {}, h("p", {}, about), list, fields, setButton));
  show(await get("secrets"));
}
