//! Prepares a member that only talks to an external scheduler, and does not need the project.

use schedhost_core::WorkspaceInfo;

use super::{Prelude, Preparation};
use crate::{Error, Packages, Workspace, quote::sh, session::Lane};

impl Workspace {
    /// Gives the member an empty folder, and whatever environment `activate` provides.
    pub(crate) async fn prepare_bare(
        &self,
        request: &Preparation<'_>,
    ) -> Result<WorkspaceInfo, Error> {
        let activate = self.machine.spec().activate;
        let packages =
            Packages::choose(&request.spec.environment, activate.as_deref(), &|_| Ok(None))?;
        // The job's variables are for its image, and a PATH among them would hide the external
        // scheduler's commands.
        let spec = schedhost_core::JobSpec { env: Default::default(), ..request.spec.clone() };
        let request =
            &Preparation { spec: &spec, variables: request.variables.clone(), ..*request };
        let prelude = Prelude::new(self, request, &packages);
        let folder = self.project_folder();
        let script = sh!(
            "mkdir -p {}; write {}/prelude {}",
            folder,
            self.folder,
            prelude.script(&self.folder)
        );
        self.machine.run(Lane::Quick, &script).await?;
        Ok(WorkspaceInfo { folder, user: self.facts.user.clone(), ..WorkspaceInfo::default() })
    }
}
