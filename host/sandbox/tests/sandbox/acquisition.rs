//! What an acquisition policy is told of the core's types.

use std::sync::Arc;

use schedhost_core::{
    AcquisitionChange, AcquisitionDecision, Allowance, CloudOffer, Demand, JobId, JobView,
    MachineView, Offer, Progress, RemainingBudget, Rental, RentalId, RentalStage, RentalView,
    Timestamp, WHOLE,
};
use schedhost_sandbox::AcquisitionPlugin;
use serde_json::json;

use crate::{BUILTINS, spec, table};

const PLENTY: Allowance = Allowance { per_hour: f64::INFINITY, machines: u32::MAX };
const FUNDS: RemainingBudget =
    RemainingBudget { dollars: f64::INFINITY, now: PLENTY, at_best: PLENTY };

fn job(id: u64) -> AcquisitionChange {
    let mut spec = spec(1);
    (spec.roles[0].needs.gpus, spec.roles[0].needs.gpu_model) = (1, Some("rtx_4090".into()));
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
    let room = MachineView { capacity: offer.capacity(), ..MachineView::default() };
    let cloud_offer = CloudOffer { cloud: "cloud".into(), offer };
    let rental = Rental { id: RentalId(7), cloud_offer, stage, ..Rental::default() };
    AcquisitionChange::Rental(Box::new(RentalView { rental, markets: vec![0], room }))
}

#[test]
fn a_waiting_job_is_matched_with_the_model_of_a_rental_unless_that_is_leaving() {
    let assignment =
        AcquisitionDecision::Assign { rental: RentalId(7), job: JobId(1), slots: vec![0] };
    for (stage, is_used) in [(RentalStage::Starting, true), (RentalStage::Draining, false)] {
        let mut buyer = AcquisitionPlugin::start(&BUILTINS["cheapest"], &table(json!({}))).unwrap();
        let queue: Vec<_> = (1..=5000).map(job).collect();
        assert!(
            buyer
                .decide(Timestamp(0), FUNDS, &queue)
                .unwrap()
                .contains(&AcquisitionDecision::Search(0))
        );
        let moves = buyer.decide(Timestamp(1), FUNDS, &[idle_rental(stage)]).unwrap();
        assert_eq!(moves.contains(&assignment), is_used);
        // The long queue has been explained, and costs nothing more.
        assert!(buyer.decide(Timestamp(2), FUNDS, &[]).unwrap().len() < 3);
    }
}
