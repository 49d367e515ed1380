// What every page has: copy buttons, buttons that call the API, tabs, live parts and the theme.

import { send } from "./api.js";
import { element, errorNote } from "./dom.js";
import "./live.js";
import "./theme.js";

function notify(error) {
  const note = errorNote(error);
  note.append(element("button", { type: "button", className: "quiet", onclick: () => note.remove() }, "Dismiss"));
  document.getElementById("notice").replaceChildren(note);
  return note;
}

async function copy(button) {
  const code = button.closest(".code").querySelector("pre");
  // Browsers have the clipboard's API only on HTTPS and on localhost.
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(code.textContent);
  } else {
    getSelection().selectAllChildren(code);
    document.execCommand("copy");
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function isConfirmed(question, answer) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = answer;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

async function act(button) {
  const { method, url, confirm, then } = button.dataset;
  if (confirm && !(await isConfirmed(confirm, button.textContent))) return;
  await send(method, url);
  if (then) location.assign(then);
  else location.reload();
}

function select(tab) {
  for (const each of tab.parentElement.children) {
    each.ariaSelected = each === tab;
    each.tabIndex = each === tab ? 0 : -1;
    document.getElementById(each.getAttribute("aria-controls")).hidden = each !== tab;
  }
  tab.focus();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.matches("[data-copy]")) copy(button).catch(notify);
  else if (button?.matches("[data-method]")) act(button).catch(notify);
  else if (button?.matches("[role=tab]")) select(button);
});

document.addEventListener("keydown", ({ target, key }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (!step || !target.matches("[role=tab]")) return;
  const tabs = [...target.parentElement.children];
  select(tabs.at((tabs.indexOf(target) + step) % tabs.length));
});

// Behind a proxy, only the browser knows the service's address.
for (const code of document.querySelectorAll("[data-origin] :is(#fetching, #command)")) {
  for (const node of code.childNodes) node.textContent = node.textContent.replace(code.closest("[data-origin]").dataset.origin, location.origin);
}

document.addEventListener("stale", ({ detail }) => notify(detail).classList.add("stale"));
