//! Tests of which GPUs match a job's `gpu` setting. The SDK has the same rule, from the same file.

use schedhost_core::{Device, Needs, Offer, Query};

/// The cards that vast.ai lists, each as vast.ai, `nvidia-smi` and a user would name it.
const CARDS: [[&str; 3]; 75] = [
    ["970", "NVIDIA GeForce GTX 970", "gtx970"],
    ["A10", "NVIDIA A10", "a10"],
    ["A100 PCIE", "NVIDIA A100 80GB PCIe", "A100-PCIe"],
    ["A100 SXM4", "NVIDIA A100-SXM4-80GB", "A100 SXM"],
    ["A100X", "NVIDIA A100X", "a100x"],
    ["A30", "NVIDIA A30", "A 30"],
    ["A40", "NVIDIA A40", "Tesla A40"],
    ["GH200 SXM", "NVIDIA GH200 144G HBM3", "GH200"],
    ["GTX 1050 Ti", "NVIDIA GeForce GTX 1050 Ti", "1050ti"],
    ["GTX 1060", "NVIDIA GeForce GTX 1060 6GB", "1060"],
    ["GTX 1070", "NVIDIA GeForce GTX 1070", "1070"],
    ["GTX 1070 Ti", "NVIDIA GeForce GTX 1070 Ti", "1070 Ti"],
    ["GTX 1080", "GeForce GTX 1080", "GTX_1080"],
    ["GTX 1080 Ti", "GeForce GTX 1080 Ti", "GTX1080Ti"],
    ["GTX 1650", "NVIDIA GeForce GTX 1650", "1650"],
    ["GTX 1660", "NVIDIA GeForce GTX 1660", "1660"],
    ["GTX 1660 S", "NVIDIA GeForce GTX 1660 SUPER", "1660 Super"],
    ["GTX 1660 Ti", "NVIDIA GeForce GTX 1660 Ti", "1660ti"],
    ["GTX TITAN X", "NVIDIA GeForce GTX TITAN X", "Titan X"],
    ["H100 NVL", "NVIDIA H100 NVL", "h100nvl"],
    ["H100 PCIE", "NVIDIA H100 PCIe", "H100_PCIE"],
    ["H100 SXM", "NVIDIA H100 80GB HBM3", "H100 SXM5"],
    ["H200", "NVIDIA H200", "h200"],
    ["InstinctMI100", "AMD Instinct MI100", "MI100"],
    ["L4", "NVIDIA L4", "nvidia-l4"],
    ["L40", "NVIDIA L40", "l40"],
    ["L40S", "NVIDIA L40S", "l40s"],
    ["P104-100", "NVIDIA P104-100", "P104"],
    ["P106-100", "NVIDIA P106-100", "P106"],
    ["Q RTX 6000", "Quadro RTX 6000", "RTX 6000"],
    ["Q RTX 8000", "Quadro RTX 8000", "RTX 8000"],
    ["Quadro K620", "Quadro K620", "K620"],
    ["Radeon Pro VII", "AMD Radeon Pro VII", "radeon vii"],
    ["RTX 2060", "NVIDIA GeForce RTX 2060", "2060"],
    ["RTX 2060S", "NVIDIA GeForce RTX 2060 SUPER", "2060 Super"],
    ["RTX 2070", "NVIDIA GeForce RTX 2070", "2070"],
    ["RTX 2070S", "NVIDIA GeForce RTX 2070 SUPER", "2070super"],
    ["RTX 2080", "NVIDIA GeForce RTX 2080", "2080"],
    ["RTX 2080S", "NVIDIA GeForce RTX 2080 SUPER", "2080s"],
    ["RTX 2080 Ti", "NVIDIA GeForce RTX 2080 Ti", "2080ti"],
    ["RTX 3060", "NVIDIA GeForce RTX 3060", "3060"],
    ["RTX 3060 laptop", "NVIDIA GeForce RTX 3060 Laptop GPU", "3060 Laptop"],
    ["RTX 3060 Ti", "NVIDIA GeForce RTX 3060 Ti", "3060ti"],
    ["RTX 3070", "NVIDIA GeForce RTX 3070", "3070"],
    ["RTX 3070 Ti", "NVIDIA GeForce RTX 3070 Ti", "3070ti"],
    ["RTX 3080", "NVIDIA GeForce RTX 3080", "3080"],
    ["RTX 3080 Ti", "NVIDIA GeForce RTX 3080 Ti", "3080ti"],
    ["RTX 3090", "NVIDIA GeForce RTX 3090", "GeForce RTX 3090"],
    ["RTX 3090 Ti", "NVIDIA GeForce RTX 3090 Ti", "RTX_3090_Ti"],
    ["RTX 4000Ada", "NVIDIA RTX 4000 Ada Generation", "4000 Ada"],
    ["RTX 4060", "NVIDIA GeForce RTX 4060", "4060"],
    ["RTX 4060 Ti", "NVIDIA GeForce RTX 4060 Ti", "4060ti"],
    ["RTX 4070", "NVIDIA GeForce RTX 4070", "4070"],
    ["RTX 4070S", "NVIDIA GeForce RTX 4070 SUPER", "RTX 4070 Super"],
    ["RTX 4070S Ti", "NVIDIA GeForce RTX 4070 Ti SUPER", "4070TiSuper"],
    ["RTX 4070 Ti", "NVIDIA GeForce RTX 4070 Ti", "4070ti"],
    ["RTX 4080", "NVIDIA GeForce RTX 4080", "4080"],
    ["RTX 4080S", "NVIDIA GeForce RTX 4080 SUPER", "RTX 4080 Super"],
    ["RTX 4090", "NVIDIA GeForce RTX 4090", "rtx4090"],
    ["RTX 4090D", "NVIDIA GeForce RTX 4090 D", "4090d"],
    ["RTX 5000Ada", "NVIDIA RTX 5000 Ada Generation", "RTX 5000 Ada"],
    ["RTX 6000Ada", "NVIDIA RTX 6000 Ada Generation", "6000ada"],
    ["RTX A2000", "NVIDIA RTX A2000 12GB", "A2000"],
    ["RTX A4000", "NVIDIA RTX A4000", "A4000"],
    ["RTX A4500", "NVIDIA RTX A4500", "A4500"],
    ["RTX A5000", "NVIDIA RTX A5000", "A5000"],
    ["RTX A6000", "NVIDIA RTX A6000", "RTXA6000"],
    ["RTX PRO 6000 S", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "PRO 6000 Server"],
    ["RTX PRO 6000 WS", "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "pro6000ws"],
    ["Tesla P100", "Tesla P100-PCIE-16GB", "P100"],
    ["Tesla P4", "Tesla P4", "P4"],
    ["Tesla P40", "Tesla P40", "P40"],
    ["Tesla T4", "Tesla T4", "nvidia-tesla-t4"],
    ["Tesla V100", "Tesla V100-SXM2-16GB", "V100"],
    ["Titan V", "NVIDIA TITAN V", "titan v"],
];

fn needs(wanted: &str) -> Needs {
    Needs { gpus: 1, gpu_model: Some(wanted.into()), ..Needs::default() }
}

fn matches_offer(wanted: &str, model: &str, vram_mib: u64) -> bool {
    let offer =
        Offer { cpus: 64_000, gpus: 1, gpu_model: model.into(), vram_mib, ..Offer::default() };
    Query { needs: needs(wanted), ..Query::default() }.objection(&offer).is_none()
}

fn matches_device(wanted: &str, model: &str, memory_mib: u64) -> bool {
    Device { index: 0, model: model.into(), memory_mib }.suits(&needs(wanted))
}

#[test]
fn each_name_of_a_card_matches_that_card_and_no_other() {
    for [listed, printed, typed] in CARDS {
        for [other_listed, other_printed, _] in CARDS {
            let is_same = other_listed == listed;
            for wanted in [listed, typed] {
                assert_eq!(
                    matches_offer(wanted, other_listed, 1),
                    is_same,
                    "{wanted}: {other_listed}"
                );
                assert_eq!(
                    matches_device(wanted, other_printed, 1),
                    is_same,
                    "{wanted}: {other_printed}"
                );
            }
            assert_eq!(
                matches_device(printed, other_printed, 1),
                is_same,
                "{printed}: {other_printed}"
            );
            // vast.ai does not say which form of these two a machine has.
            let is_listed = is_same && !["Tesla P100", "Tesla V100"].contains(&listed);
            let matches = Device::is_model(other_listed, printed);
            assert_eq!(matches, is_listed, "{printed}: {other_listed}");
        }
        assert!(!matches_offer(typed, "N/A", 1), "{typed}");
    }
}

#[test]
fn a_size_is_compared_with_the_name_or_else_the_memory() {
    let cases = [
        ("A100 80GB", "A100 SXM4", 81920, true),
        ("A100 80GB", "A100 SXM4", 40960, false),
        ("A100-80G", "A100 PCIE", 81920, true),
        ("A100 80GB", "NVIDIA A100-SXM4-40GB", 40960, false),
        ("A100 40GB", "NVIDIA A100-SXM4-80GB", 81920, false),
        ("H100 80GB", "H100 SXM", 81559, true),
        ("H200 141GB", "NVIDIA H200", 143771, true),
        ("T4 16GB", "Tesla T4", 15109, true),
        ("L40S 48 GB", "NVIDIA L40S", 46068, true),
        ("RTX 3080 12GB", "NVIDIA GeForce RTX 3080", 10240, false),
        ("Titan V 12GB", "NVIDIA TITAN V", 12288, true),
        ("GH200 480GB", "NVIDIA GH200 480GB", 97871, true),
        ("GH200 96GB", "NVIDIA GH200 480GB", 97871, true),
        ("A100 99999999999999999999999GB", "A100 SXM4", 81920, false),
    ];
    for (wanted, model, mib, matches) in cases {
        assert_eq!(matches_offer(wanted, model, mib), matches, "{wanted}: {model} of {mib} MiB");
        assert_eq!(matches_device(wanted, model, mib), matches, "{wanted}: {model} of {mib} MiB");
    }
    assert!(!matches_offer("A100 40GB", "A100 SXM4", 81920));
    assert!(!matches_offer("H100 80GB", "H100 NVL", 95830));
    assert!(matches_device("RTX 3080 10GB", "NVIDIA GeForce RTX 3080", 12288));
}

#[test]
fn a_family_has_all_its_forms_and_slices() {
    let slice = "NVIDIA A100-SXM4-80GB MIG 2g.20gb";
    let cases = [
        ("H100", "H100 NVL", true),
        ("A100", "A100 PCIE", true),
        ("A100", "A100X", false),
        ("A10", "NVIDIA A10G", false),
        ("A10", "NVIDIA A10-24Q", true),
        ("RTX PRO 6000", "RTX PRO 6000 S", true),
        ("RTX 6000 Blackwell", "RTX PRO 6000 WS", true),
        ("GeForce", "NVIDIA GeForce RTX 3090 Ti", true),
        ("GeForce", "Tesla T4", false),
        ("Titan RTX", "NVIDIA TITAN V", false),
        ("A100", slice, true),
        ("MIG", slice, true),
        ("MIG", "NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", true),
        ("MIG", "NVIDIA A100-SXM4-80GB", false),
        ("2g.20gb", slice, true),
        ("1g.20gb", slice, false),
        ("2g.20gb", "NVIDIA RTX A4500", false),
    ];
    for (wanted, model, matches) in cases {
        assert_eq!(matches_device(wanted, model, 20000), matches, "{wanted}: {model}");
    }
}
