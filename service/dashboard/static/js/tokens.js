import { Activity } from "./activity.js";
import { call } from "./api.js";
import { refresh } from "./live.js";

const form = document.getElementById("new-token");
const made = document.getElementById("made");
const activity = new Activity(document.getElementById("outcome"));

async function make() {
  const { name, scope, project, days } = Object.fromEntries(new FormData(form));
  const body = JSON.stringify({ name, scopes: [scope], project, expires_in_days: Number(days) || null });
  document.getElementById("secret").textContent = (await call("POST", "/tokens", { body })).token;
  made.hidden = false;
  made.focus();
  form.reset();
  await refresh();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  activity.run(make, event.submitter);
});

// A revocation leads here and not to a reload, which would wipe a secret that has not been copied yet.
addEventListener("hashchange", () => {
  if (location.hash !== "#revoked") return;
  history.replaceState(null, "", location.pathname + location.search);
  activity.run(refresh);
});
