// Files that go with a message.

import { INLINE_IMAGE } from "./conversation.js";
import { element } from "./dom.js";

/** @import { Attachment } from "./conversation.js" */

/** Half of the text that the server takes in a request, since JSON makes a file longer. */
const LARGEST_TEXT_MEBIBYTES = 8;
/** The server's own limit. */
const LARGEST_IMAGE_MEBIBYTES = 20;
const MEBIBYTE = 2 ** 20;

/**
 * @param {File} file
 * @param {"readAsText" | "readAsDataURL"} method As text, the browser reads UTF-8, or UTF-16 with its byte order mark.
 * @returns {Promise<string>}
 */
export function readFile(file, method) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader[method](file);
  });
}

/**
 * Throws the cause if the model cannot be shown the file.
 * @param {File} file
 * @param {boolean} takesImages
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file, takesImages) {
  const { name } = file;
  const isImage = INLINE_IMAGE.test(`data:${file.type};base64,`);
  // An SVG is text.
  if (!isImage && file.type.startsWith("image/") && file.type !== "image/svg+xml") {
    throw new Error("it is not a PNG, JPEG, WebP or GIF");
  }
  const largest = isImage ? LARGEST_IMAGE_MEBIBYTES : LARGEST_TEXT_MEBIBYTES;
  if (file.size > largest * MEBIBYTE) {
    throw new Error(`it is larger than ${largest} MiB`);
  }
  if (isImage) {
    if (!takesImages) {
      throw new Error("this server takes no images");
    }
    return { name, image: await readFile(file, "readAsDataURL") };
  }
  const text = await readFile(file, "readAsText");
  if (text.includes("\0") || text.includes("\ufffd")) {
    throw new Error("it is not text in UTF-8 or UTF-16");
  }
  return { name, text: text.replace(/\r\n?/g, "\n") };
}

/**
 * @param {Attachment} attachment
 * @returns {HTMLLIElement}
 */
export function chip(attachment) {
  const picture = "image" in attachment ? [element("img", { src: attachment.image, alt: "" })] : [];
  return element("li", {}, ...picture, attachment.name);
}
