// Where drafts are kept. A tab has its own copy, so that two tabs do not overwrite each other, and the browser the latest.

const MAX_DRAFTS = 40;
// The editor's source and the Convert form are never dropped to make room.
const MAY_GO = /\/(op|copy|job)\/[^/]*$/;
const PREFIX = "opforge.draft/";
// So that a sign-in to another project, in the same browser, sees none of these.
const keyOf = (name) => `${PREFIX}${document.querySelector("meta[name=project]").content}/${name}`;

/** A browser may refuse its storage, or have no more room in it. Gives each result that there is. */
const inEachStore = (act) =>
  ["sessionStorage", "localStorage"].flatMap((name) => {
    try {
      return act(window[name]) ?? [];
    } catch {
      return [];
    }
  });

export const load = (name) => inEachStore((store) => JSON.parse(store.getItem(keyOf(name))))[0]?.state;

/** Whether it was kept. */
export function save(name, state) {
  const text = JSON.stringify({ at: Date.now(), state });
  const write = (store) => {
    // If there is no room, an older version must not come back in its place.
    store.removeItem(keyOf(name));
    store.setItem(keyOf(name), text);
    return true;
  };
  return inEachStore(write).length > 0;
}

inEachStore((store) => {
  const ages = Object.keys(store).filter((key) => key.startsWith(PREFIX) && MAY_GO.test(key)).map((key) => [JSON.parse(store[key]).at, key]);
  for (const [, key] of ages.sort(([a], [b]) => b - a).slice(MAX_DRAFTS)) store.removeItem(key);
});
