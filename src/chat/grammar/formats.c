/* formats.c: the values of JSON Schema's `format` keyword, as regular expressions. */
#include "base/macros.h"
#include "chat/grammar/regex.h"

#define LEAP_YEAR "([1-9]\\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
#define DATE                                                                                                      \
    "([1-9]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|" LEAP_YEAR \
    "-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" HOUR_MINUTE ")"
#define AMOUNT "\\d{1,5}"
#define CLOCK_SPAN "T(" AMOUNT "H(" AMOUNT "M(" AMOUNT "S)?)?|" AMOUNT "M(" AMOUNT "S)?|" AMOUNT "S)"
#define CALENDAR_SPAN "(" AMOUNT "Y(" AMOUNT "M(" AMOUNT "D)?)?|" AMOUNT "M(" AMOUNT "D)?|" AMOUNT "D)"
#define DOMAIN_NAME "([a-z0-9]+(-[a-z0-9]+)*\\.)+[a-z]{2,24}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9a-fA-F]"
#define GROUPS(min, max) "(" HEX "{1,4}(:" HEX "{1,4}){" #min "," #max "})"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define IPV6 "(" GROUPS(7, 7) "|" GROUPS(0, 3) "?::" GROUPS(0, 2) "?|" GROUPS(0, 1) "?::" GROUPS(3, 4) ")"
#define UUID(version) "^" HEX "{8}-" HEX "{4}-" #version HEX "{3}-[89abAB]" HEX "{3}-" HEX "{12}$"
#define BASE64(digit) "^(" digit "{4})*(" digit "[AQgw]==|" digit "{2}[AEIMQUYcgkosw048]=)?$"
#define URI_TEXT "([\\w.~!$&'()*+,;=:@/?-]|%" HEX "{2})*"

/* Some of these leave out rare spellings that their standard allows. Those after `uri` are Pydantic's. */
rfg_term rfg_format(rfg_regex *r, rf_str name)
{
    static const char *const formats[][2] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration", "^P(" CALENDAR_SPAN "(" CLOCK_SPAN ")?|" CLOCK_SPAN "|" AMOUNT "W)$"},
        {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
        {"email", "^[\\w+-]+(\\.[\\w+-]+)*@" DOMAIN_NAME "$"},
        {"hostname", "^(localhost|" DOMAIN_NAME ")$"},
        {"ipv4", "^" IPV4 "$"},
        {"ipv6", "^" IPV6 "$"},
        {"uri", "^([a-z][a-z0-9+.-]{0,15}://(localhost|" DOMAIN_NAME "|" IPV4 ")(:[1-9]\\d{0,3})?([/?]" URI_TEXT
                ")?|(mailto|urn|tel|data):\\w" URI_TEXT "|file:///" URI_TEXT ")(#" URI_TEXT ")?$"},
        {"uuid1", UUID(1)},
        {"uuid3", UUID(3)},
        {"uuid4", UUID(4)},
        {"uuid5", UUID(5)},
        {"uuid6", UUID(6)},
        {"uuid7", UUID(7)},
        {"uuid8", UUID(8)},
        {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
        {"base64", BASE64("[A-Za-z0-9+/]")},
        {"base64url", BASE64("[\\w-]")},
    };
    for (size_t i = 0; i < RF_COUNT(formats); i++)
        if (rf_str_is(name, formats[i][0]))
            return rfg_pattern(r, rf_cstr(formats[i][1]));
    return RFG_ALL;
}
