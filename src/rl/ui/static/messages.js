// A chat's messages, with their images and tool calls. `id` is the run that has stored the images, if any has.

import { get, h } from "./dom.js";

export function message(id, each) {
  const { role, content, reasoning_content } = each;
  const body = Array.isArray(content) ? content.map((one) => part(id, one)) : content;
  const thinking = reasoning_content && !String(content).includes("</think>") && h("div.text.soft", {}, reasoning_content);
  return [h("div.soft", {}, role), thinking, h("div.text", {}, body), calls(each)];
}

function part(id, { type, text, image_url }) {
  if (type !== "image_url" || !id) return text ?? `[${type}]`;
  const picture = h("img.picture", { alt: "an image of the prompt" });
  get("image", { id, reference: image_url.url }).then(
    (src) => (picture.src = src),
    (error) => (picture.alt = error.message),
  );
  return picture;
}

export function calls({ tool_calls }) {
  return (tool_calls ?? []).map((call) => [
    h("div.soft", {}, "tool call"),
    h("div.text", {}, `${call.function.name}(${call.function.arguments})`),
  ]);
}
