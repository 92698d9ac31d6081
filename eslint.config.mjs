import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { languageOptions: { globals: globals.browser } },
  // templates/report.html defines `mount` just above this script.
  { files: ["workbench/views/app/report.js"], languageOptions: { globals: { mount: "readonly" } } },
];
