#include "compress/signals/calibration_text.h"

#include "base/random.h"

static const struct {
    const char *evidence, *aside, *question;
} notes[RF_CALIBRATION_NOTES] = {
    {"The ferry to Lundmoor leaves from the north pier at a quarter past six.", "Bicycles travel free of charge.",
     "When does the ferry to Lundmoor leave?"},
    {"The ferry to Skarness was cancelled for the winter because its hull had cracked.", "A bus runs in its place.",
     "Why was the ferry to Skarness cancelled?"},
    {"The town library holds 48,300 books, a third of them in the basement.", "It was once a grain store.",
     "How many books does the library hold?"},
    {"The observatory on Heron Hill was paid for by a guild of clockmakers.", "Its dome is made of tin.",
     "Who funded the observatory?"},
    {"Sourdough for the festival must rest for fourteen hours before it is baked.", "Rye needs more water than wheat.",
     "How long should the dough rest?"},
    {"The backup job failed on Tuesday because the storage volume was full.", "Nobody noticed until the next morning.",
     "What caused the backup to fail?"},
    {"The billing service listens on port 7412 and speaks only plain HTTP.", "It is restarted every night.",
     "Which port does the billing service use?"},
    {"The search service listens on port 9265 and keeps its index in memory.", "Two copies of it run at all times.",
     "Which port does the search service use?"},
    {"Grey herons nest in the tall alders beside the old millpond.", "They return in late February.",
     "Where do the herons build their nests?"},
    {"The stone bridge over the Wend was swept away by a flood in 1871.", "An iron one replaced it.",
     "In what year was the bridge destroyed?"},
    {"Tenants must give ninety days of notice before they move out.", "Pets are allowed on the ground floor.",
     "How much notice does a tenant have to give?"},
    {"The choir rehearses in the gymnasium while the chapel roof is being repaired.", "New singers are always welcome.",
     "Where does the choir practise at the moment?"},
    {"Sales of garden furniture fell by twelve percent in the third quarter.", "Sales of paint were steady.",
     "What happened to garden furniture sales?"},
    {"The function trim_path removes repeated slashes and returns a new string.", "It never touches the disk.",
     "Which function removes repeated slashes?"},
    {"The blue glaze on the oldest jugs gets its colour from ground cobalt ore.", "The kiln was fired with peat.",
     "What makes the glaze blue?"},
    {"The harbour team won the rowing cup after the favourites broke an oar.", "It rained throughout the race.",
     "Who won the rowing cup?"},
    {"The night porter has been sneezing and running a high temperature since Sunday.",
     "The lobby was repainted in May.", "Who is ill?"},
    {"The head gardener cannot pay her rent and owes money to three banks.", "The roses are pruned in March.",
     "Who is in debt?"},
    {"Seedlings die if the greenhouse gets colder than four degrees.", "The vents open by themselves.",
     "What is the lowest temperature that the seedlings survive?"},
    {"The spare key to the boathouse is kept behind the barometer in the hall.", "The boats are varnished each spring.",
     "Where can I find the spare key?"},
    {"The treaty of Olmbeck ended a quarrel about fishing rights in the estuary.", "It was written in two languages.",
     "What dispute did the treaty settle?"},
    {"The mountain railway climbs 1,140 metres through nine tunnels.", "The carriages are heated by stoves.",
     "How many tunnels does the railway pass through?"},
    {"Parcels heavier than twenty kilograms are sent by freight instead of by post.", "Labels are printed at the desk.",
     "How are heavy parcels shipped?"},
    {"The museum's most valuable object is a silver compass from a wrecked whaler.", "School classes visit on Fridays.",
     "Which exhibit is worth the most?"},
};

void rf_calibration_text(rf_buf *out, uint64_t seed, int n_notes)
{
    rf_random random = {seed};
    int order[RF_CALIBRATION_NOTES] = {0};
    for (int i = 0; i < RF_CALIBRATION_NOTES; i++) {
        int other = rf_random_below(&random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (int i = 0; i < n_notes; i++)
        rf_buf_printf(out, "%s %s\n\n", notes[order[i]].evidence, notes[order[i]].aside);
}

rf_str rf_calibration_question(int note)
{
    return rf_cstr(notes[note].question);
}

rf_str rf_calibration_evidence(int note)
{
    return rf_cstr(notes[note].evidence);
}
