#include "plan/question/intent_rules.h"

#include "base/macros.h"
#include "base/regex.h"
#include "plan/question/classifier.h"

/* A request that matches no rule needs the whole text if the classifier's log odds exceed this. */
static const double whole_text_log_odds = 1.0;

/* clang-format off */

/* Words for the pasted material, and ways to point at it. */
#define MATERIAL "(?:doc(?:ument)?|text|article|passage|paper|report|file|code(?:base)?|log|transcript|book|story|" \
    "essay|chapter|contract|agreement|thread|e-?mail|table|data(?:set)?|csv|json|list|content|context|passage|post|" \
    "draft|manuscript|diff|patch|pr|script|conversation|chat|speech|novel|note|spreadsheet|page|source|material|" \
    "excerpt|program|module|meeting|interview|manual|spec|policy|proposal|thesis|letter|review|thing)s?"
#define THE_MATERIAL "(?:(?:th(?:e|is|ese|at)|my|our) (?:\\w+ ){0,2}?" MATERIAL "|the (?:above|following|below))\\b"
#define THIS "(?:(?:this|these|it|them|everything|here|above|below)\\b|" THE_MATERIAL ")"
#define ABOUT_TEXTS "(?:topic|theme|subject|structure|argu(?:e|ment)|author|writer|speaker|point|idea|message|cover|" \
    "discuss|conclu(?:de|sion)|purpose|goal|genre|style|kind|type|sort|claim|suggest|teach|lesson|learn|know|" \
    "important|interesting|relevant|notable|main|key|basic|general|most|matter|happen|develop|evolve|change|" \
    "section|part|character|people|plot|quality|problem|issue|result|finding|recommendation|step|decision|" \
    "organi[sz]e|contain|include|talk|try|good|bad|better|best|worst|worth|wrong|missing|understand|sense|" \
    "anything|something|else|really|actually|basically|other|they)(?:s|es|d|ed|ing)?"
#define TEXT_PART "(?:chapter|section|paragraph|sentence|passage|part|scene|line|quote|word|phrase|function|method|" \
    "class|file|row|column|entry|entrie|record|message|comment|review|clause|topic|theme|idea|argument|point|character|speaker)s?"
#define MENTIONS "(?:say|mention|state|allow|cover|includ|specif|requir|support|permit|ha[sv]|contain|list|defin|appl|" \
    "giv|tell|let|provid|offer|nam|us[ei]|expir|renew|valid|sign|dat|refer|cit|explain|show|accept|call|need|work with)\\w*"
#define A_LIMIT "\\b(?:(?<!in |of )may|must|shall|can(?! you| be (?:found|seen))|(?:is|are|am i) (?:allowed|permitted|required)|at most)\\b"
#define AUXILIARY "(?:is|are|was|were|do|does|did|can|could|should|would|will|has|have|had|may|must|am)"

/* Verbs that work on all of a text, and verbs that fetch from it. */
#define SUMMARISE "su+m+[ae]r+[iy][sz]e|sum (?:\\w+ ){0,3}up|condense|recap|outline|abridge|shorten|distil+|digest|" \
    "boil|synthesi[sz]e|brief me|catch me up"
#define REWRITE "re-?(?:write|word|phrase|format|structure|factor|organi[sz]e|order|work|tell|cast|name|produce|type)|" \
    "paraphrase|proof-?read|(?:copy-?)?edit|revise|polish|improve|fix|correct|simplify|expand|convert|turn|" \
    "transform|format|clean|tidy|port|migrate|adapt|make|change|replace|remove|delete|strip|redact|anonymi[sz]e|" \
    "add|insert|annotate|comment|document|put|render|modernize|modernise|optimi[sz]e|update|tighten|trim|cut|" \
    "capitali[sz]e|punctuate|transcribe|repeat|continue|finish|complete|merge|split|de-?dup(?:licat)?e|normali[sz]e"
#define AGGREGATE "count|tally|total|sum|average|list(?! of\\b)|enumerate|itemi[sz]e|tabulate|catalog(?:ue)?|collect|" \
    "gather|compile|sort|rank|group|categori[sz]e|classify|cluster|label|tag|index|map|chart|plot|trace|track"
#define JUDGE "review|critique|critici[sz]e|analy[sz]e|assess|evaluate|grade|rate|score|judge|audit|compare|contrast|" \
    "(?:fact|spell|sanity)[- ]?check|check|verify|validate|lint|debug|scan|skim|roast|go (?:through|over)|" \
    "look (?:over|through)|walk (?:me )?through|break (?:\\w+ ){0,3}down|spot|flag|highlight|discuss|interpret"
#define COMPOSE "write|draft|create|generate|produce|compose|prepare|build|design|draw|suggest|propose|come up|brainstorm"
#define FETCH "find|tell|give|show|name|explain|quote|look (?:up|for)|locate|identify|describe|state|define|extract|" \
    "get|pull|search|provide|report|remind|point|cite|determine|calculate|compute|work out|figure out|retrieve|" \
    "print|output|copy|paste|clarify|confirm|say|pick|grab|fetch|know|wonder(?:ing)?|looking for|remember|" \
    "recall|see (?:if|whether|wh\\w+)|let me know|dig (?:up|out)|track down|spell out"

#define LABEL "(?:(?:my|the|user(?:['’]s)?|your|final)[ _])?" \
    "(?:question|query|q|task|request|instructions?|prompt|frage|pregunta|问题|問題|質問|вопрос)"
static rf_builtin_regex label = {.source =
    "^(?:\\s*#+ " LABEL "\\s*$|[\\s#*>_-]*(?:<" LABEL ">|" LABEL "(?: is)?[*_]* ?[:：][*_]*)\\s*)"};

/* How to answer, which says nothing of what is asked. */
#define THE_ANSWER "(?:your (?:\\w+ )?(?:answer|reply|response|reasoning|work)|(?:the|an?) (?:\\w+ )?answer)\\b(?! (?:to|for|of|key)\\b)"
static rf_builtin_regex manner = {.source =
    "^(?:answer|respond to|reply to) (?:the|my|this|that) (?:\\w+ )?(?:question|query) (?:using|based|from|with|in)\\b(?!.*(?:[?？؟]|: \\S))|"
    "^(?!.*(?:[?？؟]|: \\S|\\b(?:summar|translat|overview|(?:every|each|all|wh(?:at|o|en|ere|ich|y)|how)\\b)))(?:"
    "(?:answer|respond|reply)(?: \\w+ly| just)*(?: (?:in|with|using|as|from|based on|like|yes|true)\\b|\\W*$)|"
    "(?:only )?(?:put|write|give|format|return|provide|keep|make|output|state|present|limit|wrap|explain|justify|support|"
    "show|print|tell|express|base) (?:me )?(?:only |just )?" THE_ANSWER "|" THE_ANSWER " (?:should|must)\\b|"
    "keep it\\b|be (?:as )?(?:brief|concise|short|precise|specific|exact|accurate|honest|direct)|"
    "(?:do not|don['’]t|never) (?:add|include|explain|make|guess|output|use|repeat|invent|speculate|write|say|give)\\b[^,;]*$|"
    "(?:(?:make|be) sure (?:to|you)|remember to|always) (?:cite|quote|answer|respond|memori[sz]e|read)\\b|"
    "(?:cite|include|give|provide|quote|mention) (?:the |your |an? )?(?:exact |relevant )?"
    "(?:source|citation|(?:page|line|section) number|reference|unit)s?\\W*$|"
    "(?:let['’]s )?think (?:step|carefully)|if (?:you (?:do not|don['’]t|cannot|can['’]t|are (?:not |un)sure)|the answer|un(?:sure|certain))|"
    "read " THE_MATERIAL "(?: \\w+ly| first| above| below)*(?: before \\w+|\\W*$)|find (?:the )?(?:most )?relevant quotes)"};

/* What may come before a request's verb or question word. */
static rf_builtin_regex preamble = {.source =
    "^(?:[\\s#*>_¿-]|(?:hi|hey|hello|ok(?:ay)?|thanks|great|now|so|also|and|then|next|first|finally|just|quickly|briefly|"
    "carefully|please|pls|plz|kindly)\\b[,!]?|(?:can|could|would|will) (?:you|u)(?: mind)?\\b|"
    "(?:i|we)(?:['’]d| would|['’]m| am| was)? (?:need|want|like|love|trying)(?: you to| to(?= know| find| understand| see))\\b|i(?:['’]m| am| was)?(?= wonder| look)|"
    "help me\\b|your (?:task|job) is to\\b|read " THIS "(?: \\w+)?(?:,| and)|"
    "(?:based on|according to|using|from|in|given|for) " THE_MATERIAL "(?: above| below)?,?)*+"};

static rf_builtin_regex courtesy = {.source =
    "\\b(?:please|pls|plz|kindly|(?:can|could|would) (?:you|u)|i(?:['’]d| would)? (?:need|want|like)(?! to (?!know|find))|help me|"
    "(?:tell|give|show) me|your (?:task|job)|bitte|por favor|s['’]il (?:te|vous) pla[iî]t|пожалуйста)\\b|请|ください"};
static rf_builtin_regex question_word = {.source =
    "^(?:(?:(?:in|on|at|for|to|by|from|with|of|under|during) )?(?:wh?at|wh?ats|wht|which|who|whom|whose|why|how)\\b|"
    "(?:when|where)(?:['’]?s| " AUXILIARY ")\\b)"};
static rf_builtin_regex asks_a_limit = {.source = "^how (?:many|much|often|long)\\b[^.?]*" A_LIMIT "[^.?]*\\W*$"};
static rf_builtin_regex asks_about_a_symbol = {.source = "^\\W*(?:explain|describe|show) `?\\w+_\\w+\\W*$"};
static rf_builtin_regex inversion = {.source = "^" AUXILIARY "(?:n['’]t)?\\s"};
static rf_builtin_regex final_mark = {.source = "[?？؟][\\s*_)]*(?:</\\w+>\\s*)?$|(?:\\bask(?:s|ed|ing)?|question(?: is)?|know):? [\"“][^\"“”]+\\?[\"”]\\W*$"};
static rf_builtin_regex command = {.source =
    "^(?:" SUMMARISE "|translate|" REWRITE "|" AGGREGATE "|" JUDGE "|" COMPOSE "|" FETCH "|answer)(?: [^\\s=]|[.:!]?$)(?<!^continue)"};
static rf_builtin_regex need = {.source = "^(?:i|we)(?:['’]d| would)? (?:only |just )?(?:need|want|like) (?:an?|the|some)\\b|"
    "^(?:just|only) (?:need |want )?the\\b|\\b(?:trying to|can['’]?t|cannot|couldn['’]t|don['’]t) (?:seem to )?(?:find|remember|recall|see|locate)\\b|"
    "^i forg[eo]t\\b|^need the\\b|^true or false|\\bsomewhere\\b|\\bi need the\\b|(?:,| and) (?:just )?(?:tell|show) me\\b|, (?:what|where|when|who)|"
    "^read (?:me|out)\\b|, (?:please )?(?:" FETCH ") (?:it|me|the|that)\\b|^(?:looking|searching) for\\b|^(?:curious|not sure|no idea) (?:about|if|wh|how)"};
static rf_builtin_regex negated_task = {.source =
    "^.{0,60}?\\b(?:no need (?:for|to)|don['’]t|do not|not asking for|skip|without|instead of) (?:\\w+ ){0,3}?(?:summar|translat|recap|overview)\\w*\\W*"};
static rf_builtin_regex plain_task = {.source = "^(?:tl;? ?dr|su+m+[ae]r+[iy][sz]e|translate|proof-?read|rewrite)\\b"};
static rf_builtin_regex points_at_material = {.source =
    "\\b(?:(?:(?:this|these|my) (?:\\w+ ){0,2}?|the (?:whole |entire |attached |given |provided )?)" MATERIAL "\\b|"
    "the (?:above|following|below)\\b|(?:this|these)\\s*(?:[.:?!]|$|(?:in|into|to|for)\\b))"};
static rf_builtin_regex code_like = {.source = "^(?:\\t|  )|[;{}(\\[,]\\s*$|^\\s*(?://|/\\*|[\"“|])| [-+*/]?= "};

/* A word that is none of these names something. */
static rf_builtin_regex content_word = {.source =
    "\\b(?!(?:" MATERIAL "|" AUXILIARY "|" FETCH "|" ABOUT_TEXTS "|an?|the|this|these|that|those|it|its|them|i|me|my|you|your|we|us|our|"
    "of|in|on|to|for|from|with|about|and|or|but|if|as|at|by|be|not|no|so|only|just|now|then|here|there|s|t|ll|m|d|"
    "what|whats|why|how|which|who|please|pls|thanks?|ok(?:ay)?|yes|sure|hi|hello|go(?:ing)?|ahead|more|again|all|any|up|"
    "above|below|following|given|provided|attached|pasted?|next|earlier|previous|first|last|long|end|after|before|"
    "answers?|questions?|query|ask(?:ed)?|read|use|using|based|according|consider|respond|reply|information|"
    "brief(?:ly)?|concise(?:ly)?|short(?:ly)?|careful(?:ly)?|simple|simply|plain|terms|english|detail|one|few|"
    "words?|sentences?|lines?|means?|says?|think|thoughts|help(?:ful)?|assistant|need|want|like)\\b)[\\p{L}\\p{N}_]"};

/* A text that names nothing either points at a request elsewhere, or is about everything. */
static rf_builtin_regex points_elsewhere = {.source =
    "\\b(?:answer|questions?|query|respond|reply|go ahead|assistant|thanks?|ok(?:ay)?|yes|sure|hi|hello)\\b|"
    "^\\W*(?:here|below|read|use|consider|go|the following|this is|" MATERIAL ")\\b"};

/* Few English sentences lack all of these, and other languages have none of them. */
static rf_builtin_regex english_word = {.source =
    "\\b(?:the|this|these|that|and|with|from|your?|it|are|be|not|please|thanks?|answers?|only|one)\\b"};
static rf_builtin_regex several_words = {.source = "^(?!.*[_(=<{])(?:\\pL[\\pL\\pM'’]*[ ,-]+\\pL|[^\\P{L}\\p{Latin}])"};

static rf_builtin_regex leaning = {.source =
    "^(?:and|but|so|what about|how about)\\b|\\b(?:he|she|him|his|hers?|they|them|their|its?|that one|that\\W*$|those)\\b"};
static rf_builtin_regex about_the_answer = {.source =
    "\\b(?:(?:your|that|the|this) (?:(?:last|previous) )?(?:answer|reply|response|explanation|summary|sentence|quote)|"
    "what you (?:just )?(?:said|wrote))\\b|^\\w+ that\\b(?! " MATERIAL ")|^(?:make|put|say|shorten|rephrase|repeat) it\\b|"
    "^continue\\W*$"};

typedef enum { ANY, ASKING, TELLING } mood;

static struct {
    rf_whole_task task;
    mood mood;
    rf_builtin_regex pattern;
} tasks[] = {
    {RF_WHOLE_SUMMARY, ANY, {.source =
        "\\b(?:tl;? ?dr|su+m+[ae]r+[iy][sz]\\w+|synopsis|gist|recap|run-?down|eli5|nutshell|take-?aways?|big picture|"
        "cliff ?notes|(?:an?|short|brief|quick|executive) (?:\\S+ ){0,2}(?:summary|overview|outline|abstract|digest)|"
        "short version|(?:main|key|major|central|core|important|top|recurring|common) (?:\\w+ )?"
        "(?:points?|ideas?|themes?|topics?|arguments?|findings|messages?|lessons?|insights|claims|events|issues|"
        "concepts|conclusions|risks|changes|decisions|complaints)|highlights|action items|table of contents|"
        "zusammenfass\\w+|fass\\w* .*zusammen|r[ée]sum(?:[ea]|ez|er|en|ir|o)\\b(?<!^resume)|riassum\\w+|riassunto|"
        "samenvat\\w+|резюм\\w+|кратко\\w*|перескаж\\w+)\\b|^\\W*(?:summary|overview|outline)\\b|^resume (?:est|el|lo|o )|"
        "总结|總結|概括|摘要|要約|まとめ|요약"}},
    {RF_WHOLE_SUMMARY, TELLING, {.source = "^(?:" SUMMARISE ")\\b"}},
    {RF_WHOLE_SUMMARY, ASKING, {.source =
        "^what(?:['’]s| is| are| was| does| do)? " THIS " (?:\\w+ )?(?:about|do|doing|for|cover|argue|saying|mean)\\W*$|"
        "^what(?:['’]s| is)? (?:happen\\w+|going on|went on|changed?|was (?:discussed|decided|agreed)) (?:in |at )?" THIS "|"
        "^how does " THIS " work|\\b(?:plot|storyline|moral|purpose|thesis|structure|point) of " THIS}},
    {RF_WHOLE_TRANSLATION, ANY, {.source =
        "\\b(?:übersetz\\w+|tradu[cizk]\\w*|vertaa?l\\w*|переве[дс]\\w+)\\b|翻译|翻譯|翻訳|번역|"
        "\\b(?:english|french|german|spanish|italian|portuguese|dutch|russian|chinese|japanese|korean) "
        "(?:version|translation)\\b"}},
    {RF_WHOLE_TRANSLATION, TELLING, {.source = "\\btranslat(?!ed)|" THIS " (?:in|into|to) (?:\\w+ )?\\w+(?:ish|ese|an|ch|ic|indi)\\b"}},
    {RF_WHOLE_REWRITE, TELLING, {.source = "^(?:" REWRITE ")\\b"}},
    {RF_WHOLE_COUNT, ASKING, {.source =
        "^how (?:many times|often|frequently)\\b(?!.*" A_LIMIT ").*(?:appear|occur|mention|use|show|repeat|come up|sa(?:y|id)|call|log|" THIS ")|"
        "^how many (?!.*" A_LIMIT ")(?:\\w+ ){0,2}(?:words|lines|rows|entries|records|sentences|paragraphs|items|errors|warnings|requests|"
        "functions|occurrences|mentions|instances|messages|tests|files|sections|of the(?:se)?)\\b|"
        "^how many (?!.*" A_LIMIT ")(?:different|distinct|unique)\\b|^how long is " THIS "\\W*$|"
        "^how many\\b(?!.*" A_LIMIT ").*(?:\\b(?:are|were)(?: there)? in " THIS "|does " THIS " (?:have|contain|define|list|mention|cite)|"
        "mentioned|listed|named|appear|in (?:total|all)\\b|altogether)"}},
    {RF_WHOLE_LIST, ASKING, {.source = "^" AUXILIARY " (?:\\S+ ){1,4}ever\\b"}},
    {RF_WHOLE_COUNT, ANY, {.source =
        "\\b(?:(?:most|least) (?:common|frequent|often|used|mentioned|active)\\w*|the (?:most|least)\\W*$|word count|frequency of|"
        "(?:average|mean|median|sum|total|percentage|share|proportion|fraction|number) (?:\\w+ ){0,4}"
        "(?:across|over all|of all|(?:in|of) " THIS ")|(?:highest|lowest|largest|longest|slowest) .*\\bin " THIS "|"
        "altogether|median|average|the mean\\b|correlat\\w+|distribution|what (?:percent\\w*|share|fraction|proportion) (?:of|is|are|were)|"
        "(?:the|grand) total(?! (?:population|area|length|due|price|purchase))|in total|add(?:s|ed)? up|on average|counting)"}},
    {RF_WHOLE_COUNT, ASKING, {.source =
        "\\b(?:ha[sd]|have|gets?|got|appears?|with|in|makes?|made|uses?|used|sent|sold|took|spent|causes?d?|saw) "
        "(?:the )?(?:most|fewest|least|highest|lowest|more|fewer|biggest|largest)\\b"}},
    {RF_WHOLE_LIST, TELLING, {.source = "^(?!list the (?:two|three|four|five)\\b)(?:" AGGREGATE ")\\b"}},
    {RF_WHOLE_LIST, ANY, {.source =
        "\\b(?:(?<!does |do |is )(?:every|each)(?! (?:day|week|month|year|time|other)\\b)|(?<!^)every(?:one|body)|every(?:thing|where)|"
        "all (?:the|of|(?:\\w+ ){0,2}\\w+s)|an? (?:\\w+ )?(?:list|table|breakdown|inventory|index) of|any ?where|"
        "(?:evolve|develop|change|progress|shift)s?(?= (?:over|across|through|during|from the)|\\W*$)|across (?=the|all|th)|(?<!read the )(?:whole|entire|complete|full) (?:\\w+ )?" MATERIAL "|throughout|timeline|glossary|"
        "(?:line|section|paragraph|chapter)[- ]by[- ]\\w+|start to finish|beginning to end|over the course of|"
        "(?:are|were|get) (?:mentioned|discussed|covered|cited|referenced|listed|named))\\b"}},
    {RF_WHOLE_JUDGEMENT, TELLING, {.source = "^(?!(?:check|verify) (?:if|whether|wh|how))(?:" JUDGE ")\\b"}},
    {RF_WHOLE_JUDGEMENT, ANY, {.source =
        "\\b(?:(?:un)?biased|consistent(?:ly)?|coherent|convincing|persuasive|readable|repetitive|rambling|wordy|well[- ]\\w+ed|"
        "well[- ]written|genre|mood|pacing|reading level|comes? across|take away|taken together|taking .* together|what did i miss|"
        "would you say|in your (?:view|opinion)|your (?:honest )?(?:assessment|view)|hold (?:up|together)|worth (?:reading|my)|"
        "any good|how (?:good|well|strong|clear|readable)|should i (?:know|worry|be (?:worried|concerned|aware)|sign|change|cut)|"
        "my (?:draft|essay|english|writing|prose|manuscript|story|paper|thesis|grammar|novel|argument|cv|r[ée]sum[ée])|"
        "als geheel|insgesamt|en general|dans l['’]ensemble|qu['’]en penses|qu[ée] (?:opinas|te parece)|was h[äa]ltst|"
        "overall(?! (?:length|width|height|weight))|in general|as a whole|tone|sentiment|writing style|feedback|critique|pros and cons|"
        "strengths|weaknesses|what do you (?:think|make)|your (?:opinion|thoughts|take|impression)|red flags?|typos|"
        "inconsisten\\w+|contradict\\w*|anomal\\w+|outliers|duplicates|trends|patterns|stands? out|"
        "anything (?:wrong|unusual|odd|suspicious|missing|concerning|important|interesting|i should)|"
        "(?:any|find|for) (?:\\w+ ){0,2}(?:bugs|errors|mistakes|problems|issues|vulnerabilities|flaws|gaps|risks)|"
        "(?:wrong with|missing from|improve|title for|audience (?:of|for)) " THIS ")\\b|"
        "^(?:is|are|does) " THIS " (?:\\w+ )?(?:good|well|correct|clear|ready|safe|secure|consistent|convincing|"
        "biased|accurate|fair|ok|make sense|flow|read|look|sound)"}},
    {RF_WHOLE_JUDGEMENT, ASKING, {.source =
        "^" AUXILIARY "(?:n['’]t)? (?:any of |all of )?(?:this\\b|these\\b|" THE_MATERIAL "|the (?:author|writer|writing|"
        "argument|narrat\\w+|plot|ending|prose)\\b)(?!.*\\b" MENTIONS ")|^how \\w+ (?:is|are|was) (?:this|these|my|" THE_MATERIAL ")\\b|"
        "^(?:how|what|where) (?:\\w+ ){0,2}(?:c(?:an|ould)|should|would) (?:i|we|you|this|it) (?:be )?(?:\\w+ )?"
        "(?:improv|simplif|shorten|tighten|strengthen|restructur|refactor|cut|trim|describ|characteri|rate|grade|title)|"
        "^what (?:kind|sort|type) of (?:" MATERIAL "|person|man|woman|character|audience|reader)|^who is " THIS " (?:\\w+ )?(?:for|aimed)|"
        "^how (?:does|did|do|has) .*\\b(?:evolve|develop|change|progress|grow|shift|unfold|var(?:y|ie))"}},
    {RF_WHOLE_LIST, ANY, {.source =
        "\\b(?:(?:\\w{3,}est|best|worst|most \\w+) (?:\\w+ )?" TEXT_PART "|(?:which|what) (?:\\w+ )?(?:topics|themes|parts|"
        "ideas|patterns|functions|rows|entries|words|characters|names|sections|chapters|kinds|types)|"
        "(?:in )?wh(?:at|ich) order (?:do|does|did|are|were)|(?:but|and|are|is|who|which \\w+) never|never (?:get|actually|used)|but not (?:in )?the|generally|on the whole|standard deviation|vibe|"
        "is the (?:most \\w+|\\w{3,}est)\\W*$|could be (?:cut|removed|reworded|shared|simplified|improved)|any of th(?:is|ese)|again and again|keeps? (?:com|appear|recurr|happen|show)\\w+|recur(?:s|ring)?|repeated(?:ly)?|"
        "over time|(?:per|by) (?:category|type|user|customer|region|speaker|author|endpoint|status|department)|"
        "unused|dead code|unique|distinct|majority|consensus|top (?:\\d+|three|five|ten)|busiest|"
        "on balance|high[- ]level|bird['’]?s[- ]eye|broad(?:ly| strokes)|in short|in essence|bottom line|essentials|"
        "(?:important|relevant|essential|good|best|salient) (?:bits|parts|stuff|things|points)|scale of|out of (?:5|10|ten|five)|"
        "analysis|assessment|evaluation|(?:cheat|fact) ?sheet|study guide|flash ?cards|quiz|mind ?map|change ?log|release notes|"
        "architecture|data ?flow|narrative arc|character arc|suitable for|appropriate for|too (?:long|formal|harsh|technical))\\b|"
        "^how often (?:does|do|did)\\b(?!.*" A_LIMIT ")|^(?:pick|choose|select)\\b|^(?:give|make|get|show) (?:me|us) (?:an?|some|\\d+|three|five|ten) "
        "(?!(?:\\w+ )?(?:link|number|date|definition|example|name|quote|contact|reference|figure|price|page)\\b)"}},
    {RF_WHOLE_REWRITE, ANY, {.source =
        "\\b(?:[ck]orrig\\w+|corrij\\w+|исправ\\w+|re+scri\\w+|r[ée]+cri\\w+|umschreib\\w+|überarbeit\\w+|перепиш\\w+)\\b|"
        "改写|润色|校对|校正"}},
    {RF_WHOLE_EVERY_PART, ANY, {.source =
        "\\b(?:alle[nsr]?|jede[nrs]?|ganzen?|gesamten?|tous|toutes|chaque|todos|todas|cada|tutt[ie]|ogni|wszystki\\w+|все|всех|"
        "кажд\\w+|wie oft|combien de fois|[cq]u[aá]ntas ve[cz]es|quante volte|сколько раз|"
        "worum geht|de qu[ée] (?:se )?trata|de quoi (?:parle|s)|"
        "di cosa parla|о ч[её]м|principa(?:les|is|ux)|wichtigsten|haupt(?:punkte|aussage\\w*)|основные)\\b|"
        "所有|全部|全文|整体|主要|大意|多少次|すべて|全て|全体|모든|전체"}},
    {RF_WHOLE_WRITING, TELLING, {.source = "^(?:" COMPOSE ")\\b(?! down\\b)|^(?:i|we)\\b.* an? .*\\b(?:of|from|for|on) " THIS}},
    {RF_WHOLE_LIST, TELLING, {.source = "^(?:extract|pull|get|grab|identify|find|name) (?:out )?(?:the|any) (?:\\w+ )?\\w+[^s\\W]s\\b"}},
};

/* clang-format on */

const char *rf_whole_task_name(rf_whole_task task)
{
    static const char *const names[] = {
        [RF_WHOLE_SUMMARY] = "a summary",
        [RF_WHOLE_TRANSLATION] = "a translation",
        [RF_WHOLE_REWRITE] = "a rewrite",
        [RF_WHOLE_COUNT] = "a count",
        [RF_WHOLE_LIST] = "a list or an aggregate",
        [RF_WHOLE_JUDGEMENT] = "a judgement",
        [RF_WHOLE_EVERY_PART] = "a result for every part",
        [RF_WHOLE_WRITING] = "new writing",
        [RF_WHOLE_OVERVIEW] = "an overview",
        [RF_WHOLE_OTHER] = "an overview or an aggregate",
        [RF_WHOLE_UNKNOWN] = "something that riffle cannot classify",
    };
    return names[task];
}

size_t rf_sentence_end(rf_str text, size_t from)
{
    static const char *const wide_stops[] = {"。", "？", "！"};
    size_t at = from;
    for (bool stopped = false; at < text.n && !stopped;) {
        char c = text.p[at++];
        stopped = c == '\n' || ((c == '.' || c == '?' || c == '!') && at < text.n && rf_is_space(text.p[at]));
        if (c == '.' && at >= from + 2 && (at == from + 2 || text.p[at - 3] == ' ' || text.p[at - 3] == '.'))
            stopped = false; /* an initial */
        for (size_t i = 0; (c & 0x80) && i < RF_COUNT(wide_stops); i++)
            stopped |= rf_str_ends(rf_str_slice(text, from, at), wide_stops[i]);
    }
    while (at < text.n && rf_is_space(text.p[at]))
        at++;
    return at;
}

static rf_str after(rf_builtin_regex *prefix, rf_str text)
{
    size_t end = rf_builtin_regex_end(prefix, text);
    return end == RF_NOT_FOUND ? text : rf_str_from(text, end);
}

static rf_whole_task find_task(rf_str core, bool asking)
{
    for (size_t i = 0; i < RF_COUNT(tasks); i++)
        if (tasks[i].mood != (asking ? TELLING : ASKING) && rf_builtin_regex_in(&tasks[i].pattern, core))
            return tasks[i].task;
    return RF_WHOLE_NONE;
}

bool rf_intent_is_label(rf_str text)
{
    return text.n && !after(&label, text).n;
}

bool rf_intent_is_manner(rf_str sentence)
{
    return rf_builtin_regex_in(&manner, rf_str_trim(after(&preamble, after(&label, sentence))));
}

bool rf_intent_may_be_foreign(rf_str text)
{
    return rf_builtin_regex_in(&several_words, text) && !rf_builtin_regex_in(&english_word, text);
}

/* From the first sentence to the last that is neither a label nor an instruction on how to answer. */
static rf_str trim_instructions(rf_str text, bool *labelled)
{
    rf_span span = {0};
    bool after_label = false;
    for (size_t at = 0, end; at < text.n; at = end) {
        end = rf_sentence_end(text, at);
        rf_str sentence = rf_str_slice(text, at, end);
        bool is_label = rf_intent_is_label(sentence);
        if (!is_label && !rf_intent_is_manner(sentence)) {
            *labelled |= after_label;
            span = (rf_span){span.end ? span.start : at, end};
        }
        after_label = is_label;
    }
    return rf_str_slice(text, span.start, span.end);
}

/* Adds one sentence to `w`. Returns whether the rest of the text is quoted matter: "Which function does this: ...". */
static bool read_sentence(rf_intent *w, rf_str sentence, bool labelled, bool follow_up)
{
    rf_str unlabelled = after(&label, sentence), wanted = after(&negated_task, unlabelled);
    rf_str core = rf_str_trim(after(&preamble, wanted));
    if (!core.n || rf_builtin_regex_in(&manner, core))
        return false;
    labelled |= unlabelled.n < sentence.n;
    bool marked = rf_builtin_regex_in(&final_mark, core);
    bool worded = rf_builtin_regex_in(&question_word, core), inverted = rf_builtin_regex_in(&inversion, core);
    bool commands = rf_builtin_regex_in(&command, core) || rf_builtin_regex_in(&need, wanted);
    bool polite = rf_builtin_regex_in(&courtesy, sentence);
    double strength = 4 * labelled + 4.75 * marked + 2.5 * worded +
                      2 * (inverted && (marked || core.p[core.n - 1] != '.')) + 2.5 * commands + 1.5 * polite;
    if (strength == 0 && core.n > 80)
        return false;

    size_t colon = rf_str_find(core, RF_STR(": "), 0);
    bool quotes = colon != RF_NOT_FOUND && (worded || commands);
    rf_str lead = quotes ? rf_str_slice(core, 0, colon + 1) : core;
    strength += 1.5 * (quotes && worded);
    bool asking = worded || inverted || (marked && !commands && !polite);
    rf_whole_task task =
        follow_up && rf_builtin_regex_in(&about_the_answer, lead) ? RF_WHOLE_NONE : find_task(lead, asking);
    if (!w->whole)
        w->whole = task;

    strength += 2 * rf_builtin_regex_in(&plain_task, lead) + (strength && rf_str_ends(core, ":"));
    strength = RF_MIN(strength + (task && !asking ? 1 : 0), 5) + 0.5 * labelled + 0.1 * (worded && marked);
    if (strength >= 2 && rf_builtin_regex_in(&points_at_material, lead))
        strength += strength < 4.5 ? 1.5 : 0.5;
    w->strength = RF_MAX(w->strength - 0.2, strength); /* a question with more text after it may be rhetorical */
    return quotes && !task;
}

rf_intent rf_intent_read(rf_str text, bool follow_up)
{
    rf_intent w = {0};
    bool quotes = false, labelled = false;
    text = trim_instructions(text, &labelled);
    for (size_t at = 0, end; at < text.n && !quotes; at = end) {
        end = rf_sentence_end(text, at);
        quotes = read_sentence(&w, rf_str_slice(text, at, end), labelled && at == 0, follow_up);
    }
    if (w.strength && rf_builtin_regex_in(&code_like, text))
        w.strength = RF_MAX(w.strength - 2, 0);
    w.specific = rf_builtin_regex_in(&content_word, text);
    w.needs_previous = !w.specific || (text.n < 60 && rf_builtin_regex_in(&leaning, rf_str_trim(text)));
    if (!w.whole && !w.specific && !follow_up && w.strength && !rf_builtin_regex_in(&points_elsewhere, text))
        w.whole = RF_WHOLE_OVERVIEW;
    if (w.whole || !w.specific || !w.strength || quotes || follow_up)
        return w;
    bool is_look_up = rf_builtin_regex_in(&asks_a_limit, text) || rf_builtin_regex_in(&asks_about_a_symbol, text);
    if (!is_look_up && rf_classify_request(text) > whole_text_log_odds)
        w.whole = RF_WHOLE_OTHER;
    return w;
}
