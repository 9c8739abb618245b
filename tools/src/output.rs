//! Prints and formats text. Results go to standard output, and everything else to standard error.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use anyhow::Result;
use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use offload::hub::Progress;

/// The columns that output keeps to.
pub const WIDTH: usize = 80;

/// Prints a result and a newline. Unlike `println!`, it does not panic on a closed pipe.
pub fn print(result: impl Display) -> Result<()> {
    Ok(write(&mut io::stdout(), &format!("{result}\n")).map_err(stdout_error)?)
}

/// Writes text at once: as it is to a pipe or a file, and to a terminal with its control characters spelled out.
pub fn write(stream: &mut (impl Write + IsTerminal), text: &str) -> io::Result<()> {
    if !stream.is_terminal() {
        stream.write_all(text.as_bytes())?;
        return stream.flush();
    }
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '\n' | '\t' => shown.push(character),
            // It would overwrite the line, and before a line feed it means nothing.
            '\r' => {}
            // JSON stays valid with this spelling.
            _ if character.is_control() => shown += &format!("\\u{:04x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    stream.write_all(shown.as_bytes())?;
    stream.flush()
}

/// Names standard output in one of its errors.
pub fn stdout_error(error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("standard output: {error}"))
}

/// Prints a line to standard error. A failure is ignored, since there is nowhere to report it.
pub fn tell(remark: impl Display) {
    // It may quote a model's files.
    let lines = Vec::from_iter(remark.to_string().split('\n').map(sanitized));
    crate::progress::suspend(|| _ = writeln!(io::stderr(), "{}", lines.join("\n")));
}

/// Prints a `note:` about something that a user would not expect. In a cluster, rank 0 prints it.
pub fn note(remark: impl Display) {
    match crate::launch::cluster().filter(|cluster| cluster.rank() > 0) {
        Some(cluster) => cluster.note(remark),
        None => tell(format_args!("note: {remark}")),
    }
}

/// A bar for so many bytes, which a terminal shows until it is dropped.
pub fn progress_bar(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:22!} {wide_bar} {bytes:>10} {bytes_per_sec:>13} {eta:>4}");
    ProgressBar::new(total).with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}

pub fn advance(bar: &ProgressBar, progress: Progress<'_>) {
    if bar.message() != progress.file {
        bar.set_message(progress.file.to_owned());
    }
    bar.set_position(progress.done);
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// Text from a file or a hub, with its control characters replaced.
pub fn sanitized(text: &str) -> String {
    text.replace(char::is_control, "?")
}

/// [`sanitized`], in at most `width` characters.
pub fn clipped(text: &str, width: usize) -> String {
    let text = sanitized(text);
    if text.chars().count() > width { text.chars().take(width - 2).chain(['.'; 2]).collect() } else { text }
}

/// [`sanitized`], broken between words into lines of [`WIDTH`].
pub fn wrapped(text: &str) -> String {
    let mut lines = vec![String::new()];
    for word in sanitized(text).split_inclusive(' ') {
        let line = lines.last_mut().expect("there is a first line");
        if line.len() + word.trim_end().len() <= WIDTH {
            *line += word;
        } else {
            lines.push(format!("    {word}"));
        }
    }
    lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n")
}

/// Aligned columns: the first `words` to the left, and the figures after them to the right.
pub fn table<const N: usize>(header: [&str; N], words: usize, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < words { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}
