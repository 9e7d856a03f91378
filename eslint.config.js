import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/", "fuzz/", "engine/server/web/vendor/"] },
  js.configs.recommended,
  { rules: { curly: "error", eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  {
    files: ["engine/server/web/*.js"],
    languageOptions: { globals: { ...globals.browser, DOMPurify: "readonly" } },
    rules: {
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "Text enters the page as text nodes, or through the sanitiser in markdown.js.",
        })),
      ],
    },
  },
  // Tests run in Node, and hand some functions to the browser.
  { files: ["engine/server/web/tests/*.js"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
