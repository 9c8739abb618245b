//! Preprocesses a template's source for minijinja's parser.

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::failure;
use super::limits::{LONGEST_CHAIN, MAX_SOURCE_BYTES};

/// A variable whose value is 1.
pub const ONE: &str = "__one";

pub fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

/// A text with the same meaning and lines, which compiles in bounded time and depth.
pub fn prepare(source: &str) -> Result<String, Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(failure(format!("it is longer than {} KiB", MAX_SOURCE_BYTES >> 10)));
    }
    // Jinja reads every kind of line end as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut prepared = String::new();
    let mut copied = 0;
    let mut previous = Token::BlockEnd;
    let (mut operators, mut branches) = (0, 0);
    for token in tokenize(&source, false, syntax()?) {
        let (token, span) = token?;
        match token {
            Token::BlockStart | Token::VariableStart => operators = 0,
            Token::Ident("elif") => branches += 1,
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Float(_) | Token::Comma | Token::Colon => {}
            _ => operators += 1,
        }
        if operators.max(branches) > LONGEST_CHAIN {
            return Err(failure(format!("it has over {LONGEST_CHAIN} `elif`s, or names and operators in one tag")));
        }
        let replacement = match (&previous, &token) {
            // `{% generation %}` only marks the answers for training. Like `with`, it has variables of its own.
            (Token::BlockStart, Token::Ident("generation")) => Some("with".to_owned()),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith".to_owned()),
            (Token::ParenOpen | Token::Comma, Token::Mul) => None,
            // The compiler would work out a product of constants, such as a repeated list, where no limit holds.
            (_, Token::Mul) => Some(format!("* {ONE} *")),
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared.extend([&source[copied..span.start_offset as usize], &replacement]);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    Ok(prepared + &source[copied..])
}
