//! Tests of the comparison of a rented machine's hardware with its offer.

use schedhost_core::{Defect, Device, Hardware, Offer};

fn offer(gpus: u32, model: &str, vram_gib: u64) -> Offer {
    let vram_mib = vram_gib * 1024;
    Offer { gpus, gpu_model: model.into(), vram_mib, price: 1.0, ..Offer::default() }
}

fn machine(gpus: &[(&str, u64)]) -> Hardware {
    let device = |(&(model, memory_mib), index): (&(&str, u64), u32)| Device {
        index,
        model: model.into(),
        memory_mib,
    };
    Hardware { gpus: gpus.iter().zip(0..).map(device).collect(), ..Hardware::default() }
}

#[test]
fn an_honest_gpu_passes_however_its_provider_spells_it() {
    let honest = [
        ("RTX 4090", 24, "NVIDIA GeForce RTX 4090", 24564),
        ("RTX_4090D", 24, "NVIDIA GeForce RTX 4090 D", 24564),
        ("RTX 4070S Ti", 16, "NVIDIA GeForce RTX 4070 Ti SUPER", 16376),
        ("GTX 1660 S", 6, "NVIDIA GeForce GTX 1660 SUPER", 6144),
        ("RTX 3060 laptop", 6, "NVIDIA GeForce RTX 3060 Laptop GPU", 6144),
        ("RTX 6000Ada", 48, "NVIDIA RTX 6000 Ada Generation", 46068),
        ("Q RTX 8000", 48, "Quadro RTX 8000", 46080),
        ("RTX A4000", 16, "NVIDIA RTX A4000", 15352),
        ("A100 SXM4", 80, "NVIDIA A100-SXM4-80GB", 81920),
        ("A100 PCIE", 80, "NVIDIA A100 80GB PCIe", 81920),
        ("A100 (40 GB SXM4)", 40, "NVIDIA A100-SXM4-40GB", 40536),
        ("A100 SXM4", 80, "NVIDIA PG509-210", 81920),
        ("H100 SXM", 80, "NVIDIA H100 80GB HBM3", 81559),
        ("GH200 SXM", 96, "NVIDIA GH200 480GB", 97871),
        ("B200", 180, "NVIDIA Graphics Device", 183359),
        ("A10", 24, "NVIDIA A10G", 22731),
        ("L40S", 48, "NVIDIA L40S", 46068),
        ("T4", 16, "Tesla T4", 15109),
        ("NVIDIA L4", 24, "NVIDIA L4", 23034),
        ("Tesla V100", 32, "Tesla V100S-PCIE-32GB", 32768),
        ("RTX PRO 6000", 96, "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887),
        ("RTX PRO 6000 S", 96, "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887),
        ("RTX PRO 6000 WS", 96, "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 97887),
        ("970", 4, "NVIDIA GeForce GTX 970", 4096),
        ("Titan V", 12, "NVIDIA TITAN V", 12288),
        ("GB10", 120, "NVIDIA GB10", 0),
    ];
    for (offered, gib, found, mib) in honest {
        let result = machine(&[(found, mib)]).check_gpus(&offer(1, offered, gib));
        assert_eq!(result, Ok(()), "{offered}");
    }
}

#[test]
fn another_model_fails_though_it_has_the_memory() {
    let swapped = [
        ("RTX 4090", "NVIDIA GeForce RTX 3090"),
        ("RTX 3090 Ti", "NVIDIA GeForce RTX 3090"),
        ("RTX 4080S", "NVIDIA GeForce RTX 4080"),
        ("NVIDIA H100 SXM 80GB", "NVIDIA A100-SXM4-80GB"),
        ("A100 SXM4", "NVIDIA A800-SXM4-80GB"),
        ("A100 PCIE", "NVIDIA A10"),
        ("L40S", "NVIDIA L40"),
        ("L4", "Tesla T4"),
    ];
    for (offered, found) in swapped {
        let result = machine(&[(found, 81920)]).check_gpus(&offer(1, offered, 16));
        assert!(matches!(result, Err(Defect::GpuModel { .. })), "{offered}: {result:?}");
    }
}

#[test]
fn each_gpu_that_was_rented_must_be_there_but_more_may_be() {
    let good = ("NVIDIA A100-SXM4-80GB", 81920);
    let small = ("NVIDIA A100-SXM4-40GB", 40960);
    let check = |gpus: &[_]| machine(gpus).check_gpus(&offer(2, "A100 SXM4", 80));
    assert_eq!(check(&[good]), Err(Defect::GpuCount { found: 1, offered: 2 }));
    assert_eq!(check(&[good, small]), Err(Defect::GpuMemory { found: 40960, offered: 81920 }));
    assert_eq!(check(&[good, small, good]), Ok(()));
}

#[test]
fn the_driver_must_work_and_be_new_enough_unless_the_gpus_are_not_nvidias() {
    let nvidia = offer(1, "RTX 4090", 24);
    let with = |cuda| Hardware { cuda, ..Hardware::default() };
    assert_eq!(with(Some(12.8)).check_driver(&nvidia, Some(12.8_f32.into())), Ok(()));
    assert_eq!(with(None).check_driver(&nvidia, Some(13.0)), Ok(()));
    assert!(with(Some(12.9)).check_driver(&nvidia, Some(13.0)).is_err());

    let broken = Hardware { driver_fault: Some("it failed".into()), ..Hardware::default() };
    assert!(broken.check_driver(&nvidia, None).is_err());
    for other in [offer(0, "", 0), offer(1, "InstinctMI100", 32), offer(1, "RX 7900 XTX", 24)] {
        assert_eq!(broken.check_driver(&other, None).and(broken.check_gpus(&other)), Ok(()));
    }
}

#[test]
fn a_file_system_may_be_somewhat_smaller_than_its_disk() {
    let passes = |disk_bytes, price| {
        let offer = Offer { disk_gb: 10, price, ..Offer::default() };
        Hardware { disk_bytes, ..Hardware::default() }.check_disk(&offer).is_ok()
    };
    assert!(passes(Some(8 << 30), 1.0) && passes(Some(1 << 40), 1.0) && passes(None, 1.0));
    assert!(!passes(Some(5 << 30), 1.0));
    assert!(passes(Some(5 << 30), 0.0));
}
