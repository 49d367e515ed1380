// The API's messages advise keys and routes. The rules that reword them for pages come from advice.py.

const RULES = JSON.parse(document.querySelector("meta[name=wording]").content);

export const inPageWords = (message) =>
  RULES.reduce((text, [pattern, words]) => text.replace(new RegExp(pattern, "g"), words.replaceAll("\\", "$")), message);
