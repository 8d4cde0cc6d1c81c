// The cache between views and the API. A view asks for data while it renders. After `invalidateQueries`, every query
// that is still displayed is fetched again, and shows its previous result meanwhile.

import { isTransient } from "./api.js";
import { scheduleRender } from "./dom.js";

const MAX_HIDDEN_QUERIES = 200;
const queries = new Map();
let generation = 0;
let displayedQueries = new Set();
const refreshWaiters = [];

/**
 * Return `{ data, error, isLoading }` for `key`, and call `load(previousData)` if that result is missing or stale.
 * A change of `variant` also loads again. `previousData` is given only if it is not stale.
 */
export function useQuery(key, load, { variant } = {}) {
  const cacheKey = JSON.stringify(key);
  const query = queries.get(cacheKey) ?? {};
  queries.delete(cacheKey); // Reinserting keeps the map in least-recently-used order.
  queries.set(cacheKey, query);
  const isFresh = query.generation === generation;
  if (!query.isLoading && !(isFresh && query.variant === variant)) {
    Object.assign(query, { generation, variant, isLoading: true });
    load(isFresh ? query.data : undefined)
      .then(
        (data) => Object.assign(query, { data, error: undefined }),
        // After a 4xx the previous result is wrong, and not merely out of date.
        (error) => Object.assign(query, { error }, !isTransient(error) && { data: undefined }),
      )
      .finally(() => {
        query.isLoading = false;
        scheduleRender();
      });
  }
  displayedQueries.add(query);
  return query;
}

/**
 * Like `useQuery`, for the first `pageCount` pages of a list. `loadPage(cursor)` resolves to `{ results, next, ... }`.
 * The data is the last page's body, with the results of all pages.
 */
export function usePagedQuery(key, loadPage, pageCount) {
  const loadPages = async (previous) => {
    let list = previous ?? { results: [], pageCount: 0 };
    while (list.pageCount < pageCount && list.next !== null) {
      const page = await loadPage(list.next);
      list = { ...page, results: [...list.results, ...page.results], pageCount: list.pageCount + 1 };
    }
    return list;
  };
  return useQuery(key, loadPages, { variant: pageCount });
}

/** Mark every result as stale: the library or the model has changed. */
export function invalidateQueries() {
  generation += 1;
  scheduleRender();
}

/** Resolve after the next render in which no displayed query is loading. */
export function waitForQueries() {
  scheduleRender();
  return new Promise((resolve) => refreshWaiters.push(resolve));
}

/** Run `render`, and return whether a query that it displayed is still loading. */
export function trackQueries(render) {
  displayedQueries = new Set();
  render();
  const excessCount = Math.max(queries.size - displayedQueries.size - MAX_HIDDEN_QUERIES, 0);
  for (const key of queries.keys().take(excessCount).toArray()) queries.delete(key);
  const isLoading = displayedQueries.values().some((query) => query.isLoading);
  if (!isLoading) for (const resolve of refreshWaiters.splice(0)) resolve();
  return isLoading;
}
