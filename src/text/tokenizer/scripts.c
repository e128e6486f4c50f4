#include "text/tokenizer/scripts.h"

#include <string.h>

#include "text/tokenizer/pattern.h"

/* Those of Unicode 9, as in the tokenizers library, but for Common and the three of Japanese. */
static const char SCRIPTS[] =
    "Adlam Ahom Anatolian_Hieroglyphs Arabic Armenian Avestan Balinese Bamum Bassa_Vah Batak Bengali "
    "Bhaiksuki Bopomofo Brahmi Braille Buginese Buhid Canadian_Aboriginal Carian Caucasian_Albanian "
    "Chakma Cham Cherokee Coptic Cuneiform Cypriot Cyrillic Deseret Devanagari Duployan "
    "Egyptian_Hieroglyphs Elbasan Ethiopic Georgian Glagolitic Gothic Grantha Greek Gujarati Gurmukhi "
    "Hangul Hanunoo Hatran Hebrew Imperial_Aramaic Inherited Inscriptional_Pahlavi Inscriptional_Parthian "
    "Javanese Kaithi Kannada Kayah_Li Kharoshthi Khmer Khojki Khudawadi Lao Latin Lepcha Limbu Linear_A "
    "Linear_B Lisu Lycian Lydian Mahajani Malayalam Mandaic Manichaean Marchen Meetei_Mayek Mende_Kikakui "
    "Meroitic_Cursive Meroitic_Hieroglyphs Miao Modi Mongolian Mro Multani Myanmar Nabataean New_Tai_Lue "
    "Newa Nko Ogham Ol_Chiki Old_Hungarian Old_Italic Old_North_Arabian Old_Permic Old_Persian "
    "Old_South_Arabian Old_Turkic Oriya Osage Osmanya Pahawh_Hmong Palmyrene Pau_Cin_Hau Phags_Pa "
    "Phoenician Psalter_Pahlavi Rejang Runic Samaritan Saurashtra Sharada Shavian Siddham SignWriting "
    "Sinhala Sora_Sompeng Sundanese Syloti_Nagri Syriac Tagalog Tagbanwa Tai_Le Tai_Tham Tai_Viet Takri "
    "Tamil Tangut Telugu Thaana Thai Tibetan Tifinagh Tirhuta Ugaritic Vai Warang_Citi Yi ";

/* A space, or a character of no script, goes on with the word before it. */
#define NEUTRAL " \\p{Unknown}"
#define JAPANESE "\\p{Han}\\p{Hiragana}\\p{Katakana}\\x{30fc}"

struct pattern *pattern_of_scripts(void)
{
    struct buffer regex = {0};
    buffer_append_text(&regex, "[" JAPANESE "][" JAPANESE NEUTRAL "]*");
    buffer_append_text(&regex, "|(?! )\\p{Common}(?:(?!\\x{30fc})[\\p{Common}" NEUTRAL "])*");
    for (const char *name = SCRIPTS; *name; name = strchr(name, ' ') + 1) {
        int length = (int)strcspn(name, " ");
        buffer_print(&regex, "|\\p{%.*s}[\\p{%.*s}" NEUTRAL "]*", length, name, length, name);
    }
    struct pattern *pattern = regex.failed ? NULL : pattern_from_regex(regex.data);
    buffer_free(&regex);
    return pattern;
}
