//! Tests the progress reports of quantizing, loading and prefill.

use std::sync::{Arc, Mutex};

use offload::{DeviceOptions, Generator, Model, Observer, Options, PlanOptions, Prompt, Task};

use crate::support::{
    fixtures::{cpu, path},
    test_model::{answer, greedy},
};

#[test]
fn quantizing_loading_and_prefill_report_their_progress_and_their_end() {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&reports);
    let devices = DeviceOptions { observer: Observer::new(move |report| heard.lock().unwrap().push(report)), ..cpu() };
    let plan = PlanOptions { context: Some(512), batch_rows: Some(100), ..PlanOptions::default() };
    let mut model = Model::open(path("llama")).unwrap();
    model.quantize("q8_0".parse().unwrap()).unwrap();
    let mut generator = Generator::load(&model, &Options { devices, plan, ..Options::default() }).unwrap();
    answer(&mut generator, &Prompt::from_tokens(vec![7; 350]), &greedy(3));

    let reports = reports.lock().unwrap();
    let of = |task| Vec::from_iter(reports.iter().filter(|it| it.task == task).map(|it| [it.done, it.total]));
    assert_eq!(of(Task::Reading), [[100, 350], [200, 350], [300, 350], [0, 0]]);
    for task in [Task::Converting, Task::Loading] {
        let mut amounts = of(task);
        assert_eq!(amounts.pop(), Some([0, 0]), "{task:?}");
        let [done, total] = amounts.into_iter().max().unwrap();
        assert!(done > total / 2, "{task:?}: {done} of {total}");
    }
}
