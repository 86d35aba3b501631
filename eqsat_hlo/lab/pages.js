// Filtering and sorting for each table of a page.
for (const listing of document.querySelectorAll('.listing')) {
  const body = listing.querySelector('tbody'), box = listing.querySelector('input');
  const rows = [...body.rows], texts = rows.map(row => row.textContent.toLowerCase());
  if (box) {
    const filter = () => {
      const words = box.value.toLowerCase().split(/\s+/);
      rows.forEach((row, i) => row.hidden = !words.every(word => texts[i].includes(word)));
      listing.querySelector('output').value = `${rows.filter(row => !row.hidden).length} of ${rows.length} rows`;
    };
    box.oninput = filter;
    filter();
    // After Back, the browser puts the text in the box again without an input event.
    addEventListener('pageshow', () => setTimeout(filter));
  }
  const heads = [...listing.querySelectorAll('th')];
  heads.forEach((head, column) => {
    const isNumber = head.classList.contains('n'), text = row => row.cells[column].textContent;
    const number = row => parseFloat(text(row).replaceAll(',', '')) || 0;
    head.tabIndex = 0;
    head.onkeydown = event => event.key === 'Enter' && head.click();
    head.onclick = () => {
      const descends = head.ariaSort ? head.ariaSort === 'ascending' : isNumber;
      heads.forEach(other => other.ariaSort = null);
      head.ariaSort = descends ? 'descending' : 'ascending';
      const order = isNumber ? (a, b) => number(a) - number(b) : (a, b) => text(a).localeCompare(text(b));
      body.replaceChildren(...rows.toSorted((a, b) => descends ? order(b, a) : order(a, b)));
    };
  });
}
