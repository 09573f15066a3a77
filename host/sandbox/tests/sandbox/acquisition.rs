//! Tests of how the core's types are presented to an acquisition policy.

use std::sync::Arc;

use schedhost_core::{
    AcquisitionChange, AcquisitionDecision, Allowance, CloudOffer, Demand, JobId, JobView,
    MachineView, Offer, Progress, RemainingBudget, Rental, RentalId, RentalStage, RentalView,
    Timestamp, WHOLE,
};
use schedhost_sandbox::AcquisitionPlugin;
use serde_json::json;

use crate::{BUILTINS, spec, table};

const UNLIMITED: Allowance = Allowance { per_hour: f64::INFINITY, machines: u32::MAX };
const BUDGET: RemainingBudget =
    RemainingBudget { dollars: f64::INFINITY, now: UNLIMITED, at_best: UNLIMITED };

fn job(id: u64) -> AcquisitionChange {
    let mut spec = spec(1);
    spec.roles[0].needs.gpus = 1;
    spec.roles[0].needs.gpu_model = Some("rtx_4090".into());
    let job = JobView {
        id: JobId(id),
        spec: Arc::new(spec),
        submitted: Timestamp(0),
        started: None,
        progress: Progress::default(),
        placed: Vec::new(),
        vacant: vec![0],
    };
    AcquisitionChange::Job(Demand { job, markets: vec![0], machines: Vec::new() })
}

fn idle_rental(stage: RentalStage) -> AcquisitionChange {
    let gpu_model = "NVIDIA GeForce RTX 4090".into();
    let offer = Offer { cpus: WHOLE, gpus: 1, gpu_model, ..Offer::default() };
    let free_capacity = MachineView { capacity: offer.capacity(), ..MachineView::default() };
    let cloud_offer = CloudOffer { cloud: "cloud".into(), offer };
    let rental = Rental { id: RentalId(7), cloud_offer, stage, ..Rental::default() };
    AcquisitionChange::Rental(Box::new(RentalView { rental, markets: vec![0], free_capacity }))
}

#[test]
fn a_waiting_job_is_matched_with_the_model_of_a_rental_unless_that_is_leaving() {
    let assignment =
        AcquisitionDecision::Assign { rental: RentalId(7), job: JobId(1), slots: vec![0] };
    for (stage, is_used) in [(RentalStage::Starting, true), (RentalStage::Draining, false)] {
        let mut policy =
            AcquisitionPlugin::start(&BUILTINS["cheapest"], &table(json!({}))).unwrap();
        let queue: Vec<_> = (1..=5000).map(job).collect();
        assert!(
            policy
                .decide(Timestamp(0), BUDGET, &queue)
                .unwrap()
                .contains(&AcquisitionDecision::Search(0))
        );
        let decisions = policy.decide(Timestamp(1), BUDGET, &[idle_rental(stage)]).unwrap();
        assert_eq!(decisions.contains(&assignment), is_used);
        // The policy has already explained each queued job, so it does not explain them again.
        assert!(policy.decide(Timestamp(2), BUDGET, &[]).unwrap().len() < 3);
    }
}
