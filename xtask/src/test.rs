pub fn run(_: Option<&str>) -> anyhow::Result<()> {
    Ok(())
}
pub fn lint() -> anyhow::Result<()> {
    Ok(())
}
