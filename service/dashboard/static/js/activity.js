// The place in a page that shows one task's progress, and then its error.

import { finished, upload } from "./api.js";
import { element, errorNote, size } from "./dom.js";

export class Activity {
  #controller = new AbortController();
  #label = element("small");
  #bar = element("progress", { ariaLabel: "Progress" });
  #progress = element("div", { className: "progress" }, this.#label, this.#bar);

  constructor(place) {
    this.place = place;
  }

  /** Stop the task under way, if any. */
  stop() {
    this.#controller.abort();
  }

  clear() {
    this.stop();
    this.place.replaceChildren();
  }

  /** Run `task(signal)` in place of the one under way, with the button disabled. Gives its error, if it fails. */
  async run(task, button) {
    this.clear();
    const { signal } = (this.#controller = new AbortController());
    const hadFocus = button === document.activeElement;
    if (button) button.disabled = true;
    try {
      await task(signal);
      if (!signal.aborted) this.place.replaceChildren();
    } catch (error) {
      if (signal.aborted) return;
      this.place.replaceChildren(errorNote(error));
      return error;
    } finally {
      if (button) button.disabled = false;
      if (hadFocus && document.activeElement === document.body) button.focus();
    }
  }

  /** With no share, the bar only shows that work goes on. */
  show(text, share) {
    this.#label.textContent = text;
    if (share === undefined) this.#bar.removeAttribute("value");
    else this.#bar.value = share;
    if (!this.#progress.isConnected) this.place.replaceChildren(this.#progress);
  }

  upload(url, form, signal) {
    this.show("Uploading…", 0);
    const onProgress = (sent, total) => this.show(`Uploading: ${size(sent)} of ${size(total)}`, sent / total);
    return upload(url, form, { onProgress, signal });
  }

  /** `text` says what the job does while it runs. */
  finished(job, text, signal) {
    const onWait = ({ status, blocked }) =>
      this.show(status === "running" ? text : `Waiting: ${blocked?.message ?? "for a worker to be free"}`);
    return finished(job, { onWait, signal });
  }
}
