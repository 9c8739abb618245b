// Divides a router's choices into the experts that this GPU holds, and the rest. A thread takes one choice.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        let choice = choices[index];
        let is_taken = choice.expert != ELSEWHERE && slots[choice.expert] != ABSENT;
        taken[index] = Choice(select(ELSEWHERE, choice.expert, is_taken), choice.weight);
        left[index] = Choice(select(choice.expert, ELSEWHERE, is_taken), choice.weight);
    }
}
