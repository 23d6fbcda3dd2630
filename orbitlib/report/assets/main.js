const CARDS = { lyapunov: sensitivityCards, fit: manifoldCards, ensemble: ensembleCards };

// The page cannot be rewritten by a schedule that has stopped, so it watches the clock itself.
function showOverdue() {
  for (const notice of document.querySelectorAll("[data-due]")) {
    if (Date.now() > Date.parse(notice.dataset.due)) notice.hidden = false;
  }
}
showOverdue();
setInterval(showOverdue, 60_000);

for (const job of JSON.parse(document.getElementById("data").textContent)) {
  if (!job.results) continue;
  const cards = document.querySelector(`#job-${job.job} .cards`);
  try {
    fill(cards, {}, [changeCards(job.history), CARDS[job.kind]?.(job.results), historyCards(job)]);
  } catch (error) {
    // One job's trouble must not blank the jobs after it.
    cards.append(wide(card("This job could not be drawn", String(error))));
    console.error(error);
  }
}
setPrinting(isPrinted.matches);
