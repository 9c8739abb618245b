//! Tests that need no MPI: the environment variables of MPI launchers, and plans for several `--hardware` presets.

use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::{large_mixture_config, path},
};

#[test]
#[cfg(not(feature = "mpi"))]
fn without_the_mpi_feature_rank_0_says_so_and_no_rank_runs() {
    let launchers = [
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["PMI_RANK", "PMI_SIZE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ];
    for [rank, ranks] in launchers {
        let run = || offload("run", path("llama"), "Hi -n 1 --gpu off");
        assert_refused(run().envs([(rank, "0"), (ranks, "2")]), 1, &["2 processes", "--features mpi"]);
        assert_eq!(expect_exit(0, run().envs([(rank, "1"), (ranks, "2")]).output().unwrap()), Default::default());
        assert_eq!(json_of(run().envs([(rank, "0"), (ranks, "1")]))["token_ids"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn a_command_for_one_machine_runs_on_rank_0_alone() {
    let printed = ["0", "1"].map(|rank| {
        let mut command = offload("tokenize", path("llama"), "--raw Hi");
        expect_exit(0, command.envs([("PMI_RANK", rank), ("PMI_SIZE", "2")]).output().unwrap()).0
    });
    assert!(!printed[0].is_empty() && printed[1].is_empty(), "{printed:?}");
}

#[test]
fn a_plan_says_whether_a_second_machine_would_help() {
    let config = large_mixture_config(16);
    let flags = "--hardware laptop-16g --hardware laptop-16g --link 1gbe -c 4096";
    let plan = json_of(&mut offload("plan", config.path(), flags));
    let tiers = plan["tiers"].as_array().unwrap().iter().map(|tier| tier["label"].as_str().unwrap());
    assert_eq!(Vec::from_iter(tiers), ["rank0/cpu", "rank1/cpu"]);
    let [together, alone] = ["predicted", "alone"].map(|key| plan[key]["decode_tokens_per_s"].as_f64().unwrap());
    assert!(together > 2.0 * alone, "20 GB fit two of them, and spill to the disk of one: {together} and {alone}");

    let (text, _) =
        expect_exit(0, offload("plan", config.path(), &format!("{flags} --split layers")).output().unwrap());
    assert_mentions(&text, &["on 2 x laptop-16g", "split by layers: rank 1 has layers 0 to", "rank 0 alone: prompt"]);
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");

    assert_refused(&mut offload("plan", config.path(), "--hardware laptop-16g --link 10gbe"), 2, &["each of them"]);
    assert_refused(&mut offload("plan", config.path(), &flags.replace("1gbe", "wifi")), 2, &["1gbe, 10gbe, 100gbe"]);
}
