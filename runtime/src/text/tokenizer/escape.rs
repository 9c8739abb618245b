//! Escapes special tokens that are spelled out in a message, so that they tokenize as plain text.

use std::borrow::Cow;

use aho_corasick::AhoCorasick;
use tokenizers::vocab::AddedToken;

use super::METASPACE;

/// Two of the code points that Unicode reserves for a program's own use. Inside a token's spelling they keep it from
/// being matched, and the first normalizer, which runs after the matching, removes them.
pub(in crate::text) const BREAK: &str = "\u{fdd0}\u{fdef}";

/// Gemma 3 has a token for each of these HTML tags. They are words to it, and give a prompt no structure.
const HTML_ELEMENTS: &str = "a b bbox blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li \
    s span strong sub sup table tbody td tfoot th thead tr u ul";

/// Which special tokens are escaped in a text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(in crate::text) enum Escape {
    /// None: the text is a whole prompt.
    Nothing,
    /// Control tokens. The model writes tags such as `<think>` itself, and a system message may teach them.
    Controls,
    /// Control tokens and tags, for what comes from a user or a tool.
    Structure,
}

impl Escape {
    /// The mildest one that keeps `token` from being matched, if any does.
    pub(super) fn of(token: &AddedToken) -> Option<Escape> {
        if token.special { Some(Escape::Controls) } else { is_tag(&token.content).then_some(Escape::Structure) }
    }
}

/// Whether it is a name between signs, such as `</tool_response>`. Other added tokens are words or white space.
fn is_tag(spelling: &str) -> bool {
    let is_sign = |letter: char| !letter.is_alphanumeric() && !letter.is_whitespace() && letter != METASPACE;
    let spelling = spelling.trim();
    spelling.starts_with(is_sign) && spelling.ends_with(is_sign) && spelling.contains(char::is_alphabetic)
}

fn is_html(token: &AddedToken) -> bool {
    let name = token.content.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
    let is_element = |name: &str| HTML_ELEMENTS.split(' ').any(|element| element == name.trim_start_matches('/'));
    !token.special && name.is_some_and(is_element)
}

/// Finds the special tokens that are spelled in a text, and inserts [`BREAK`] into each.
pub(super) struct Escaper {
    spellings: AhoCorasick,
    /// For each spelling, the mildest escape that breaks it.
    escapes: Vec<Escape>,
}

impl Escaper {
    pub fn new(added: &[(u32, AddedToken)]) -> tokenizers::Result<Self> {
        // In other vocabularies, `</s>` ends a text.
        let knows_html = added.iter().any(|(_, token)| token.content == "<table>");
        let tokens = added.iter().map(|(_, token)| token).filter(|token| !(knows_html && is_html(token)));
        let tokens = tokens.filter_map(|token| Some((&*token.content, Escape::of(token)?)));
        // A text's own `BREAK` survives with another inside it, since only the inner one is removed.
        let (spellings, escapes): (Vec<_>, _) = tokens.chain([(BREAK, Escape::Nothing)]).unzip();
        Ok(Escaper { spellings: AhoCorasick::new(spellings)?, escapes })
    }

    pub fn escape<'a>(&self, text: &'a str, escape: Escape) -> Cow<'a, str> {
        let found = self.spellings.find_overlapping_iter(text);
        let broken = found.filter(|found| self.escapes[found.pattern().as_usize()] <= escape);
        let mut cuts: Vec<usize> = broken.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        if cuts.is_empty() {
            return text.into();
        }
        cuts.sort_unstable();
        cuts.dedup();
        let mut escaped = String::new();
        let mut copied = 0;
        for cut in cuts {
            escaped.extend([&text[copied..cut], BREAK]);
            copied = cut;
        }
        (escaped + &text[copied..]).into()
    }
}
